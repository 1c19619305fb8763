# Phase 1 of dbnet_vgg16_vg on Flickr30k Entities, to check on a CPU that it learns. The networks,
# their initialisation and the optimizers are the same; images, regions and phrases are fewer.
_base_ = "dbnet_vgg16_vg.py"

_data = dict(data_root="data/flickr", spelling=False)
train_cfg = dict(max_iters=900, val_interval=900)
train_dataloader = dict(batch_size=4, dataset=dict(_data))
val_dataloader = dict(dataset=dict(_data))
test_dataloader = dict(dataset=dict(_data))
del _data

model = dict(
    frozen=["region_pathway.backbone"],
    preprocessing=dict(short_side=128, antialias=True),
    region_pathway=dict(rpn=dict(sizes=[16, 32, 64, 112], train_proposals=64, test_proposals=32)),
    train_cfg=dict(sampler=dict(num_top=4, num_random=4, num_outside=0, use_batch_phrases=True)),
)
param_scheduler = [dict(type="RelativeMultiStepLR", milestones=[5 / 6], gamma=0.1, by_epoch=False)]
default_hooks = dict(schedule=dict(phases=[]), checkpoint=dict(interval=300))
auto_scale_lr = dict(base_batch_size=4)
