# `dbnet_finetune` on each photo's mirror images too, with a deeper refiner that sees larger crops.
_base_ = "dbnet_finetune.py"

train_cfg = dict(max_iters=700, val_interval=350)
train_dataloader = dict(
    dataset=dict(type="MirroredPhraseDataset", mirrors=["horizontal", "vertical"])
)
model = dict(adapter=dict(refiner=dict(stages=3, crop_side=64, score_share=0.8)))
default_hooks = dict(checkpoint=dict(interval=350))
