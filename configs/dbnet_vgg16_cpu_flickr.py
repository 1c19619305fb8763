# Phase 1 of dbnet_vgg16_vg on Flickr30k Entities, to check on a CPU that it learns. The networks,
# their initialisation and the optimizers are the same; images, regions and phrases are fewer.
_base_ = "dbnet_vgg16_vg.py"

_data = dict(data_root="data/flickr", spelling=False)
train_cfg = dict(max_iters=1000, val_interval=1000)
train_dataloader = dict(batch_size=4, dataset=dict(_data))
val_dataloader = dict(dataset=dict(_data))
test_dataloader = dict(dataset=dict(_data))
del _data

model = dict(
    frozen=["region_pathway.backbone"],
    preprocessing=dict(short_side=224, antialias=True),
    region_pathway=dict(rpn=dict(sizes=[24, 48, 96, 192], train_proposals=64, test_proposals=32)),
    # So few proposals are all drawn at random, since the best ones crowd around one object.
    train_cfg=dict(sampler=dict(num_top=0, num_random=8, num_outside=4)),
)
param_scheduler = [dict(type="RelativeMultiStepLR", milestones=[5 / 6], gamma=0.1, by_epoch=False)]
default_hooks = dict(schedule=dict(phases=[]), checkpoint=dict(interval=200))
auto_scale_lr = dict(base_batch_size=4)
