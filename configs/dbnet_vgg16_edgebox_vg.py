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
)
