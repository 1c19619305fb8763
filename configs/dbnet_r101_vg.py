# DBNet with ResNet-101 on raw Visual Genome.
_base_ = "dbnet_vgg16_vg.py"

model = dict(
    region_pathway=dict(
        backbone=dict(type="ResNetBackbone", depth=101, pretrained="timm/resnet101.tv_in1k")
    )
)
