# Table 4, row 2: pruning only.
_base_ = "dbnet_vgg16_edgebox_ablation3-outside_vg.py"

model = dict(train_cfg=dict(sampler=dict(num_outside=0)))
