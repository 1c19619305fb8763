# Teaches the default model the classes of a dataset, on a CPU or a GPU. This is what
# `dbnet-mm train --data SOURCE` runs. The towers stay as published, and encode each photo once.
_base_ = "_base_/adamw.py"

from dbnet_mm.storage.published import default_model  # noqa: E402

train_cfg = dict(max_iters=400, val_interval=400)
train_dataloader = dict(batch_size=4, num_workers=0)
val_dataloader = dict(num_workers=0)

model = dict(
    default_model(),
    borrowed=["region_pathway", "text_encoder"],
    frozen=["head"],  # so phrases that are not taught keep their classifiers
    head=dict(
        type="DynamicClassifierHead",
        hidden_channels=[],
        residual=True,
        dropout=0.0,
        regularizer=0.0,
        loss=dict(type="FocalPairLoss"),
    ),
    # OWL-ViT's channels, then SigLIP's. Those describe the whole photo too, and overfit sooner.
    adapter=dict(
        type="RegionAdapter",
        reads=[(513, 1.0), (768, 0.3)],
        out_channels=64,
        refiner=dict(type="PixelRefiner", pretrained="timm/resnet18.a1_in1k", out_channels=16),
    ),
    taught=dict(type="TaughtClasses", names="from_data", learns=64 + 16),
    train_cfg=dict(
        matcher=dict(type="ScoreMatcher"),
        assigner=dict(type="RegionTextAssigner", prune=False),
        sampler=dict(type="RegionTextSampler", all_regions=True, all_if_few=True),
    ),
)
optim_wrapper = dict(
    optimizer=dict(
        rest=dict(lr=1e-2, weight_decay=0.05),
        adapter=dict(prefix="adapter", type="AdamW", lr=2e-3, weight_decay=0.05),
        resnet=dict(prefix="adapter.refiner.trunk", type="AdamW", lr=3e-4, weight_decay=0.05),
    )
)
param_scheduler = [
    dict(type="WarmupLR", steps=30, by_epoch=False),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
custom_hooks = [dict(type="TeachingHook"), dict(type="RegionCacheHook")]
default_hooks = dict(
    logger=dict(interval=100),
    checkpoint=dict(interval=400),
    model_folder=dict(keep_best=True, nms_iou=0.5),
)
auto_scale_lr = dict(base_batch_size=4)
