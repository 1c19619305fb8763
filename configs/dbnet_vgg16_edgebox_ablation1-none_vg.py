# Table 4, row 1: every pair that is not positive is a negative.
_base_ = "dbnet_vgg16_edgebox_ablation2-pruning_vg.py"

model = dict(train_cfg=dict(assigner=dict(prune=False)))
