# Both towers stay frozen and each photo is encoded once, so a CPU can train the head.
_base_ = "dbnet_owlvit_b32.py"

train_cfg = dict(max_iters=1200, val_interval=400)
train_dataloader = dict(
    batch_size=16,
    num_workers=0,
    dataset=dict(pipeline=[dict(type="LoadImageFromFile"), dict(type="PackPhraseInputs")]),
)
val_dataloader = dict(num_workers=0)
model = dict(
    frozen=["region_pathway", "text_encoder"],
    train_cfg=dict(sampler=dict(num_top=8, num_random=24, use_batch_phrases=True)),
)
custom_hooks = [dict(type="RegionCacheHook")]
param_scheduler = [
    dict(type="WarmupLR", steps=30, by_epoch=False),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
default_hooks = dict(checkpoint=dict(interval=400))
auto_scale_lr = dict(base_batch_size=16)
