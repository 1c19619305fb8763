from pathlib import Path

import pytest
from helpers import write, write_tiles

from dbnet_mm.data.mirrored import MirroredPhraseDataset
from dbnet_mm.utils.errors import InputError

BOTH = "horizontal", "vertical"


def test_boxes_follow_their_photo_into_each_mirror():
    data = write_tiles(Path("tiles"), {"train": 2})
    dataset = MirroredPhraseDataset(BOTH, data_root=str(data), split="all")
    assert len(dataset) == 6 and len(dataset.as_test_set(9)) == 2
    expected = {1: [22, 6, 38, 22], 3: [58, 6, 74, 22], 5: [22, 74, 38, 90]}
    for index, (x, y) in {1: (16, 0), 3: (79, 0), 5: (16, 95)}.items():
        sample = dataset[index]
        assert sample["gt_bboxes"][0].tolist() == pytest.approx(expected[index], abs=1e-3)
        assert sample["img"][y, x].tolist() == [0, 0, 255]  # the red box's corner, in BGR


def test_a_photo_is_not_mirrored_against_its_phrases():
    data = write_tiles(Path("tiles"), {"train": 2})
    write(data / "data.yaml", "names: [red box, blue tile, left hand]")
    write(data / "train/labels/0.txt", "2 0.5 0.5 0.2 0.2")
    assert MirroredPhraseDataset(BOTH, data_root=str(data), split="all").images.tolist() == [
        0,
        1,
        1,
        0,
        1,
    ]
    with pytest.raises(InputError, match="horizontal and vertical"):
        MirroredPhraseDataset("diagonal", data_root=str(data), split="all")
