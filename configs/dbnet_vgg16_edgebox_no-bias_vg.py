# Table 1, "DBNet w/o bias term".
_base_ = "dbnet_vgg16_edgebox_vg.py"

model = dict(head=dict(with_bias=False))
