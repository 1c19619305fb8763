# Tables 1 and 3, SCRC: its language model with DBNet's proposals, starting weights and phases.
_base_ = "densecap_vgg16_edgebox_vg.py"

model = dict(
    region_pathway=dict(type="SceneRegionPathway"),
    head=dict(type="SCRCHead", channels=1000),
)
