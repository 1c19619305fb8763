# A tiny DBNet for the generated scenes of `dbnet-mm demo`.
_base_ = "_base_/adamw.py"

train_cfg = dict(max_iters=700, val_interval=700)
train_dataloader = dict(batch_size=8, num_workers=0)
val_dataloader = dict(num_workers=0)
test_dataloader = dict(num_workers=0)

model = dict(
    type="DBNetDetector",
    preprocessing=dict(type="ImagePreprocessor", short_side=96, long_side=160, size_divisor=8),
    region_pathway=dict(
        type="ConvRegionPathway",
        backbone=dict(
            type="VGGBackbone",
            channels=[16, 32, 48, 64],
            depths=[1, 1, 1, 2],
            out_channels=128,
            pool_size=4,
            dropout=0.0,
        ),
        rpn=dict(
            type="RegionProposalNetwork",
            channels=64,
            sizes=[22, 36],
            ratios=[1.0],
            candidates=100,
            nms_iou=0.3,
            train_proposals=16,
            test_proposals=8,
        ),
        roi_extractor=dict(type="RoIAlignExtractor"),
    ),
    text_encoder=dict(
        type="CharCNN", length=32, channels=[32, 32, 32, 32, 64, 64], out_channels=128
    ),
    head=dict(type="DynamicClassifierHead", hidden_channels=[128], dropout=0.0),
    train_cfg=dict(
        # These phrases differ by single words on purpose, which METEOR would call ambiguous.
        assigner=dict(type="RegionTextAssigner", similarity_thr=None),
        sampler=dict(type="RegionTextSampler", num_top=6, num_random=4, num_outside=32),
    ),
)
optim_wrapper = dict(optimizer=dict(rest=dict(lr=2e-3)))
param_scheduler = [
    dict(type="WarmupLR", steps=30, by_epoch=False),
    dict(type="CosineAnnealingLR", by_epoch=False),
]
auto_scale_lr = dict(base_batch_size=8)
