# Tables 1 and 3, DenseCap: its language model with DBNet's proposals, starting weights and phases.
_base_ = "dbnet_vgg16_edgebox_vg.py"

model = dict(
    text_encoder=dict(_delete_=True, type="WordVocabulary", size=12_000, min_count=15),
    head=dict(_delete_=True, type="DenseCapHead", channels=512, dropout=0.5),
    # A captioner learns from positive pairs alone. DenseCap's overlap an annotation by 0.7.
    train_cfg=dict(assigner=dict(pos_iou_thr=0.7, prune=False), sampler=dict(num_outside=0)),
)
custom_hooks = [dict(type="VocabularyHook")]
optim_wrapper = dict(
    optimizer=dict(
        _delete_=True,
        text=dict(prefix="", type="Adam", lr=1e-4, weight_decay=1e-6),
        visual=_base_.optim_wrapper.optimizer.visual,
    )
)
