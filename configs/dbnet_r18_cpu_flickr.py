# The ResNet-18 config cut down for a CPU: smaller images, regions and text network.
_base_ = "dbnet_r18_flickr.py"

train_cfg = dict(max_iters=1500, val_interval=1500)
train_dataloader = dict(batch_size=8)
model = dict(
    preprocessing=dict(short_side=224),
    region_pathway=dict(
        backbone=dict(pool_size=4),
        rpn=dict(sizes=[24, 48, 96, 192], candidates=400, train_proposals=100, test_proposals=50),
    ),
    text_encoder=dict(length=64, channels=[128, 128, 128, 128, 256, 256], out_channels=512),
    head=dict(hidden_channels=[512, 512]),
    train_cfg=dict(sampler=dict(num_top=12, num_random=12, num_outside=32)),
)
optim_wrapper = dict(optimizer=dict(rest=dict(lr=5e-4)))
auto_scale_lr = dict(base_batch_size=8)
