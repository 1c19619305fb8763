import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from helpers import tiny_model_config, write
from short_runs import config, train

from dbnet_mm.apis import training
from dbnet_mm.apis.config import load_config
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.data.region_store import RegionStore
from dbnet_mm.engine import feature_cache
from dbnet_mm.engine.validation import scores_of
from dbnet_mm.models.building import build

CACHED = """
model = dict(frozen=['region_pathway'])
custom_hooks = [dict(type='RegionCacheHook')]
"""


def trained(data, text):
    return training.train(load_config(config(text)), DataOptions(str(data)))


def test_the_store_takes_any_number_of_regions(tmp_path):
    store, counts = RegionStore(3, tmp_path), (2, 0, 5)
    regions = [(torch.rand(count, 4), torch.rand(count, 3).half()) for count in counts]
    for index, (boxes, features) in enumerate(regions):
        store.put(index, (index, 9), boxes, features)
    for index in (2, 0, 1):
        torch.testing.assert_close(store.get(index), ((index, 9), *regions[index]))


def test_a_corrupt_photo_does_not_spoil_its_batch(scenes):
    data = shutil.copytree(scenes, Path("data"))
    write(data / "images/26.png", "")
    runner = trained(data, CACHED)
    cached = scores_of(runner.val_loop)
    runner.val_dataloader.dataset.stored_regions = None
    runner.val_loop.run()
    fresh = scores_of(runner.val_loop)
    assert cached.notes["unreadable images, counted as misses"] == 1
    assert cached.localization["recall"][0][9] > 0.3
    assert cached.localization["recall"][0][9] == fresh.localization["recall"][0][9]


def test_annotated_boxes_are_stored_with_their_own_features(scenes):
    text = "train_cfg = dict(type='IterBasedTrainLoop')\ntrain_dataloader = dict(num_workers=1)"
    runner = trained(scenes, CACHED + text)
    assert "regions" in next(runner.train_loop.dataloader_iterator)["data_samples"][0]
    dataset = runner.train_dataloader.dataset
    sample, image = dataset[0]["data_samples"], torch.tensor(dataset.load_image(0))
    boxes = sample.gt_instances.bboxes
    direct = runner.model.eval().encode_regions([image.permute(2, 0, 1)], [boxes])
    stored = sample.regions[-len(boxes) :]
    assert torch.equal(stored.bboxes, boxes)
    torch.testing.assert_close(stored.features, direct.features[0].half())


def test_ranks_share_the_encoding_and_each_stores_all(scenes, monkeypatch):
    """Three threads stand in for the ranks, and five photos leave the last one short."""
    detector = build(tiny_model_config()).eval()
    dataset = VisualGenomePhraseDataset(str(scenes), "val")
    expected = feature_cache.store_regions(detector, dataset, ".")
    own, table, meeting, loaded = (
        threading.local(),
        [None] * 3,
        threading.Barrier(3, timeout=60),
        [],
    )

    def gather(value):
        table[own.rank] = value
        meeting.wait()
        gathered = list(table)
        meeting.wait()
        return gathered

    def as_rank(rank):
        own.rank = rank
        return feature_cache.store_regions(detector, dataset, ".")

    load = dataset.load_image
    monkeypatch.setattr(dataset, "load_image", lambda index: loaded.append(index) or load(index))
    monkeypatch.setattr(feature_cache, "get_dist_info", lambda: (own.rank, 3))
    monkeypatch.setattr(feature_cache, "all_gather_object", gather)
    with ThreadPoolExecutor(3) as ranks:
        stores = list(ranks.map(as_rank, range(3)))
    assert sorted(loaded) == [0, 1, 2, 3, 4]
    for store in stores:
        torch.testing.assert_close(
            list(map(store.get, range(5))), list(map(expected.get, range(5)))
        )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("custom_hooks = [dict(type='RegionCacheHook')]", "model.frozen"),
        (
            CACHED + "train_dataloader = dict(dataset=dict(pipeline="
            "[dict(type='PhraseSafeFlip'), dict(type='PackPhraseInputs')]))",
            "cannot be augmented",
        ),
    ],
)
def test_features_that_would_go_stale_are_refused(text, message, scenes, capsys):
    assert train(scenes, text=text) == 1
    assert message in capsys.readouterr().err
