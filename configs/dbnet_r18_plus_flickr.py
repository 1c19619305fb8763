# Beyond the paper: box refinement, position and context in the feature, and flips.
_base_ = "dbnet_r18_flickr.py"

train_cfg = dict(max_iters=4000, val_interval=4000)
train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="PhraseSafeFlip"),
            dict(type="PackPhraseInputs"),
        ]
    )
)
model = dict(region_pathway=dict(context=True, refine=True))
