# ResNet-18, the paper's CharCNN and an RPN on Flickr30k Entities in Visual Genome's layout.
# Sized for a few minutes on one GPU.
_base_ = "_base_/adamw.py"

train_cfg = dict(max_iters=2000, val_interval=2000)
train_dataloader = dict(batch_size=32, num_workers=8, dataset=dict(data_root="data/flickr"))
val_dataloader = dict(dataset=dict(data_root="data/flickr"))
test_dataloader = dict(dataset=dict(data_root="data/flickr"))

model = dict(
    type="DBNetDetector",
    preprocessing=dict(type="ImagePreprocessor", short_side=320, square=True),
    region_pathway=dict(
        type="ConvRegionPathway",
        backbone=dict(
            type="ResNetBackbone", depth=18, pool_size=7, pretrained="timm/resnet18.a1_in1k"
        ),
        rpn=dict(
            type="RegionProposalNetwork",
            channels=256,
            sizes=[32, 64, 128, 256],
            candidates=1000,
            train_proposals=300,
            test_proposals=300,
        ),
        roi_extractor=dict(type="RoIAlignExtractor"),
    ),
    text_encoder=dict(type="CharCNN"),
    head=dict(type="DynamicClassifierHead", dropout=0.0),
    train_cfg=dict(
        assigner=dict(type="RegionTextAssigner"),
        sampler=dict(type="RegionTextSampler", num_top=50, num_random=50, num_outside=64),
    ),
)
optim_wrapper = dict(
    optimizer=dict(
        backbone=dict(prefix="region_pathway.backbone", type="AdamW", lr=3e-4, weight_decay=0.01)
    )
)
