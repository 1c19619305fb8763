# DBNet on mmdet's own ResNet-50, FPN and RoI extractor, with the paper's objective and phases.
# To use another backbone, change `backbone` and `neck.in_channels`.
_base_ = "dbnet_vgg16_vg.py"

model = dict(
    preprocessing=dict(antialias=True, size_divisor=32),
    region_pathway=dict(
        backbone=dict(
            _delete_=True,
            type="ResNet",
            depth=50,
            out_indices=(0, 1, 2, 3),
            frozen_stages=1,
            norm_cfg=dict(type="BN", requires_grad=False),
            norm_eval=True,
            init_cfg=dict(type="Pretrained", checkpoint="hf://timm/resnet50.a1_in1k"),
        ),
        neck=dict(type="FPN", in_channels=[256, 512, 1024, 2048], out_channels=256, num_outs=5),
        rpn=dict(channels=256, sizes=[32, 64, 128, 256, 512]),  # one size for each map
        roi_extractor=dict(
            type="SingleRoIExtractor",
            roi_layer=dict(type="RoIAlign", output_size=7, sampling_ratio=2, use_torchvision=True),
            featmap_strides=[4, 8, 16, 32],
        ),
        top=dict(type="LinearTop", channels=[1024, 1024]),
    ),
)
