"""What earlier releases stored gives the answers that it gave then."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_detections, noise
from safetensors.torch import save_file

from dbnet_mm import PhraseInferencer
from dbnet_mm.storage.migrations import CARD_VERSION, migrate_card

RELEASED = Path(__file__).parent / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


def with_seeded_weights(sample):
    folder = shutil.copytree(sample, Path(sample.name))
    weights = {}
    for name, shape in json.loads((folder / "shapes.json").read_text()).items():
        values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
        values = values / np.prod(shape[1:]) ** 0.5 if len(shape) > 1 else 0.5 + abs(values) / 4
        weights[name] = torch.tensor(values).float()
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_released_models_give_the_same_detections(name):
    path, expected = RELEASED / name, EXPECTED[name]
    is_whole = not (path / "shapes.json").exists()
    finder = PhraseInferencer(path if is_whole else with_seeded_weights(path), precision="fp32")
    phrases = expected.get("phrases", ["a red square", "a cross"])
    detections = finder(noise(130, 90), phrases, top_k=2)[0]["detections"]
    assert_same_detections(detections, expected["detections"])
    assert finder.threshold == expected["threshold"]
    if is_whole:  # an index knows its model by this
        assert finder.stored.fingerprint() == expected["fingerprint"]


def test_settings_that_format_1_ignored_are_dropped():
    card = {"format_version": 1, "model": {"test_cfg": {"nms_iou": 0.4, "max_per_img": 5}}}
    migrated = migrate_card(card)
    assert migrated["model"] == {"test_cfg": {"nms_iou": 0.4}}
    assert (migrated["format_version"], migrated["nms_iou"]) == (CARD_VERSION, 0.4)
    assert migrate_card(migrated) == migrated and card["format_version"] == 1
