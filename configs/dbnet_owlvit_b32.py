# Fine-tunes Google's OWL-ViT B/32 with DBNet's objective, on a GPU. The text tower stays frozen.
_base_ = "_base_/adamw.py"

train_cfg = dict(max_iters=1200, val_interval=200)
train_dataloader = dict(
    batch_size=32,
    num_workers=8,
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="PhraseSafeFlip"),
            dict(type="PackPhraseInputs"),
        ]
    ),
)

model = dict(
    type="DBNetDetector",
    preprocessing=dict(
        type="ImagePreprocessor",
        short_side=768,
        square=True,
        interpolation="bicubic",
        mean=[122.7709383, 116.7460125, 104.09373615],
        std=[68.5005327, 66.6321579, 70.32316305],
        size_divisor=1,
    ),
    region_pathway=dict(type="OwlViTRegionPathway", pretrained="google/owlvit-base-patch32"),
    text_encoder=dict(type="OwlViTTextEncoder", pretrained="google/owlvit-base-patch32"),
    head=dict(
        type="DynamicClassifierHead",
        hidden_channels=[1024],
        residual=True,
        retention=0.1,
        dropout=0.0,
    ),
    frozen=["text_encoder"],
    train_cfg=dict(
        matcher=dict(type="ScoreMatcher", box_regions=1, box_loss_weight=1.0),
        # Users' phrases often differ by one word, so only overlap prunes. 0.3 turns METEOR on.
        assigner=dict(type="RegionTextAssigner", similarity_thr=None),
        # With all 576 boxes, easy background would drown the few hard negatives.
        sampler=dict(type="RegionTextSampler", num_top=16, num_random=48, num_outside=64),
    ),
)
optim_wrapper = dict(
    optimizer=dict(
        rest=dict(lr=1e-4),
        # This objective wants all logits several units higher than OWL-ViT has them. The bias
        # must get there first, or the weights bend to do it and forget what they knew.
        offset=dict(prefix="head.bias_map.bias", type="Adam", lr=0.3),
        bias=dict(prefix="head.bias_map.weight", type="AdamW", lr=1e-2, weight_decay=0.01),
        tower=dict(prefix="region_pathway", type="AdamW", lr=1e-5, weight_decay=0.01),
    )
)
default_hooks = dict(checkpoint=dict(interval=200), model_folder=dict(keep_best=True, nms_iou=0.5))
