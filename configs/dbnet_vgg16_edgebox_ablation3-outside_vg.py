# Table 4, row 3: pruning and outside phrases, but the visual pathway is never fine-tuned.
# Row 4 is the base config.
_base_ = "dbnet_vgg16_edgebox_vg.py"

model = dict(frozen=["region_pathway.backbone"])
