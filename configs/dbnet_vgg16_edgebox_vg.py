# The paper's headline row: the authors' cleaned phrases, EdgeBox proposals and VOC start.
_base_ = "dbnet_vgg16_vg.py"

_data = dict(spelling=False, proposals="data/visual_genome/edgebox")
train_dataloader = dict(dataset=dict(_data, max_proposals=1000))
val_dataloader = dict(dataset=dict(_data, max_proposals=500))
test_dataloader = dict(dataset=dict(_data, max_proposals=500))
del _data

model = dict(
    preprocessing=dict(bgr=True, mean=[103.939, 116.779, 123.68], std=[1, 1, 1], size_divisor=1),
    # `dbnet-mm convert` makes this folder from the authors' file.
    region_pathway=dict(backbone=dict(pretrained="data/weights/vgg16_voc"), rpn=None),
    text_encoder=dict(shallow_start=False, init_std=0.1),
    head=dict(shallow_start=False, init_std=0.001),
)

# The authors' optimizers. Expect the loss to leap in the first steps: see docs/paper.md.
optim_wrapper = dict(
    optimizer=dict(
        _delete_=True,
        text=dict(prefix="", type="Adam", lr=1e-4, weight_decay=5e-4),
        slopes=_base_.optim_wrapper.optimizer.slopes,
        visual=_base_.optim_wrapper.optimizer.visual,
    )
)
