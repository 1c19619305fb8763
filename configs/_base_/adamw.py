# One phase of AdamW with warm-up and cosine decay, for short runs.
_base_ = ["runtime.py", "data.py"]

optim_wrapper = dict(
    type="OptimWrapper",
    constructor="CompositeOptimizerConstructor",
    optimizer=dict(rest=dict(prefix="", type="AdamW", lr=2e-4, weight_decay=0.01)),
    clip_grad=dict(max_norm=5),
)
param_scheduler = [
    dict(type="WarmupLR", steps=100, by_epoch=False),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
auto_scale_lr = dict(enable=False, base_batch_size=32)
