# --data replaces data_root in all three loaders.
_dataset = dict(
    type="VisualGenomePhraseDataset",
    data_root="data/visual_genome",
    spelling=False,
    pipeline=[dict(type="LoadImageFromFile"), dict(type="PackPhraseInputs")],
)
_in_order = dict(type="DefaultSampler", shuffle=False, round_up=False)

train_dataloader = dict(
    batch_size=2,
    num_workers=4,
    sampler=dict(type="ResumableSampler"),
    dataset=dict(_dataset, split="train"),
)
val_dataloader = dict(
    batch_size=8,
    num_workers=4,
    sampler=dict(_in_order),
    dataset=dict(_dataset, split="val", test_mode=True, level=2),
)
test_dataloader = dict(
    batch_size=8,
    num_workers=4,
    sampler=dict(_in_order),
    dataset=dict(_dataset, split=None, test_mode=True, level=2),
)
val_evaluator = dict(type="PhraseMetric")
test_evaluator = dict(type="PhraseMetric")

del _dataset, _in_order
