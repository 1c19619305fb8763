# The same for free-text descriptions, most of which occur once. The frequent ones are taught as
# classes are, and all of them share a learned correction to w(t) and b(t).
_base_ = "dbnet_finetune.py"

model = dict(
    frozen=["adapter.box_head"],  # it would move the boxes of all common things, for no gain
    adapter=dict(refiner=None),
    taught=dict(learns=64),
    train_cfg=dict(sampler=dict(num_outside=64)),
)
optim_wrapper = dict(
    optimizer=dict(
        weights=dict(prefix="head.weight_map", type="AdamW", lr=1e-4, weight_decay=0.05),
        bias=dict(prefix="head.bias_map", type="AdamW", lr=1e-2),
    )
)
