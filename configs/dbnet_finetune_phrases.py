# The same for free-text descriptions, most of which occur once. The frequent ones are taught as
# classes are, and all of them share a learned b(t).
_base_ = "dbnet_finetune.py"

model = dict(frozen=["head.weight_map"], train_cfg=dict(sampler=dict(num_outside=64)))
optim_wrapper = dict(optimizer=dict(bias=dict(prefix="head", type="AdamW", lr=3e-3)))
