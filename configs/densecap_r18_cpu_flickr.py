# The DenseCap baseline on the region pathway of dbnet_r18_cpu_flickr.
_base_ = "dbnet_r18_cpu_flickr.py"

model = dict(
    text_encoder=dict(_delete_=True, type="WordVocabulary", size=1200, min_count=15),
    head=dict(_delete_=True, type="DenseCapHead", channels=256),
    # A captioner learns from positive pairs alone. DenseCap's overlap an annotation by 0.7.
    train_cfg=dict(assigner=dict(pos_iou_thr=0.7, prune=False), sampler=dict(num_outside=0)),
)
custom_hooks = [dict(type="VocabularyHook")]
optim_wrapper = dict(optimizer=dict(head=dict(prefix="head", type="AdamW", lr=2e-3)))
