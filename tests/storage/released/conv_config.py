_base_ = "{{$DBNET_MM_CONFIGS:configs}}/dbnet_demo.py"
model = dict(
    precision="fp32",
    region_pathway=dict(
        backbone=dict(channels=[4, 8, 8, 8], out_channels=16, pool_size=2), rpn=dict(channels=8)
    ),
    text_encoder=dict(channels=[4, 4, 4, 4, 4, 4], out_channels=16),
    head=dict(hidden_channels=[16]),
)
train_cfg = dict(max_iters=12, val_interval=12)
train_dataloader = dict(batch_size=2)
optim_wrapper = dict(
    optimizer=dict(visual=dict(prefix="region_pathway.backbone", type="SGD", lr=1e-2, momentum=0.9))
)
default_hooks = dict(
    checkpoint=dict(interval=6),
    schedule=dict(
        phases=[
            dict(until=1 / 4, freeze=["region_pathway.backbone"]),
            dict(until=2 / 3),
            dict(lr_scale=0.1),
        ]
    ),
)
