# `dbnet_finetune` with a deeper refiner, which sees larger crops and more of them.
_base_ = "dbnet_finetune.py"

train_cfg = dict(max_iters=500, val_interval=500)
model = dict(adapter=dict(refiner=dict(stages=3, crop_side=64, score_share=0.8)))
default_hooks = dict(checkpoint=dict(interval=500))
