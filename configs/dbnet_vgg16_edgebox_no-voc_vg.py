# Table 1, "DBNet w/o VOC pretraining". These ImageNet weights take torchvision's input.
_base_ = "dbnet_vgg16_edgebox_vg.py"

model = dict(
    preprocessing=dict(bgr=False, mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]),
    region_pathway=dict(backbone=dict(pretrained="timm/vgg16.tv_in1k")),
)
