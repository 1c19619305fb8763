# DBNet with VGG-16 on raw Visual Genome: the paper's three phases as one run.
# It starts from ImageNet weights and learns its own proposals, so it needs no other download.
_base_ = ["_base_/runtime.py", "_base_/data.py"]

# Validate after 2,000 and 4,000 steps, then every 10,000 to the end of phase 1, then every 50,000.
train_cfg = dict(
    max_iters=300_000, val_interval=2000, dynamic_intervals=[(5000, 10_000), (55_000, 50_000)]
)
train_dataloader = dict(batch_size=2, dataset=dict(spelling=True))
val_dataloader = dict(dataset=dict(spelling=True))
test_dataloader = dict(dataset=dict(spelling=True))

model = dict(
    type="DBNetDetector",
    preprocessing=dict(type="ImagePreprocessor", short_side=600, long_side=1000, antialias=False),
    region_pathway=dict(
        type="ConvRegionPathway",
        backbone=dict(type="VGGBackbone", pretrained="timm/vgg16.tv_in1k"),
        rpn=dict(type="RegionProposalNetwork", train_proposals=1000, test_proposals=500),
        roi_extractor=dict(type="RoIPoolExtractor"),
    ),
    # The authors' networks, but not their starting weights or rates: see docs/paper.md.
    text_encoder=dict(type="CharCNN", shallow_start=True),
    head=dict(
        type="DynamicClassifierHead",
        with_bias=True,
        shallow_start=True,
        dropout=0.3,
        regularizer=1e-8,
        loss=dict(type="WeightedPairLoss"),
    ),
    train_cfg=dict(
        assigner=dict(
            type="RegionTextAssigner", pos_iou_thr=0.9, neg_iou_thr=0.1, similarity_thr=0.3
        ),
        sampler=dict(type="RegionTextSampler", num_top=100, num_random=50, num_outside=100),
    ),
    test_cfg=dict(nms_iou=0.3, score_thr=0.0, max_per_phrase=None),
)

optim_wrapper = dict(
    type="OptimWrapper",
    constructor="CompositeOptimizerConstructor",
    optimizer=dict(
        rest=dict(prefix="", type="AdamW", lr=1e-4, weight_decay=0.01),  # the RPN
        # Adam's moves add up over a layer's inputs, so the more inputs, the lower its rate.
        ngrams=dict(prefix="text_encoder.convs.0", type="AdamW", lr=1e-2, weight_decay=0.01),
        text=dict(prefix="text_encoder", type="AdamW", lr=4e-5, weight_decay=0.01),
        text_fc=dict(prefix="text_encoder.fc", type="AdamW", lr=4e-6, weight_decay=0.01),
        hidden=dict(prefix="head.hidden", type="AdamW", lr=2.5e-5, weight_decay=0.01),
        head=dict(prefix="head", type="AdamW", lr=2e-6, weight_decay=0.01),
        slopes=dict(prefix="head.slopes", type="Adam", lr=1e-5),
        visual=dict(
            prefix="region_pathway.backbone", type="SGD", lr=1e-3, momentum=0.9, weight_decay=5e-4
        ),
    ),
    clip_grad=dict(type="value", clip_value=10),
)
# Three phases of 50,000, 150,000 and 100,000 steps: the backbone rests in the first, and the
# rates fall to a tenth in the last.
param_scheduler = [dict(type="RelativeMultiStepLR", milestones=[2 / 3], gamma=0.1, by_epoch=False)]
default_hooks = dict(
    schedule=dict(phases=[dict(until=1 / 6, freeze=["region_pathway.backbone"])]),
    checkpoint=dict(interval=5000),
)
find_unused_parameters = True  # the backbone rests in phase 1
auto_scale_lr = dict(enable=False, base_batch_size=2)
