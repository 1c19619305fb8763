# The paper's ResNet-101 row.
_base_ = "dbnet_vgg16_edgebox_vg.py"

model = dict(
    region_pathway=dict(
        backbone=dict(
            type="ResNetBackbone", depth=101, caffe=True, pretrained="data/weights/r101_voc"
        )
    )
)
