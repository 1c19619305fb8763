from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from helpers import random_boxes, rows_of, save_image, write
from pycocotools.coco import COCO

from dbnet_mm import plugin  # noqa: F401
from dbnet_mm.data.readers.export import WRITERS, label_dataset
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.text import normalize_phrase
from dbnet_mm.utils.errors import InputError

CLASSES = ["no", "007", "<b>salt & pepper</b>", "a: [b, 'c'] #d", "猫", "two\nlines\x01", "unused"]


@pytest.mark.parametrize("format", WRITERS)
def test_labels_read_back_to_the_pixel(tmp_path, format):
    photos = {
        "a.jpg": save_image(tmp_path / "x/a.jpg", 4001, 211),
        "y_A.jpg": save_image(tmp_path / "y/A.JPG", 333, 207, orientation=6),
        "x_a.png": save_image(tmp_path / "x/a.tiff", 200, 200),
        "é & b.png": save_image(tmp_path / "x/.é & b.png", 200, 200),
    }
    rng, expected = np.random.default_rng(0), []
    with label_dataset("out", format, CLASSES) as labels:
        for name, photo in photos.items():
            boxes = random_boxes(rng, 6)
            labels.add(photo, boxes + 0.3, CLASSES[:6])
            phrases = map(normalize_phrase, CLASSES)
            expected += [(name, *row) for row in zip(phrases, boxes.tolist(), strict=False)]
        labels.add(save_image(tmp_path / "empty.jpg"), [], [])
        labels.add(save_image(tmp_path / "edge.jpg"), [[-3, 47.9, 70, 48]], ["no"])
    table = open_table(Path("out").rename("moved"))
    assert sorted(rows_of(table)) == sorted([*expected, ("edge.jpg", "no", [0, 47, 64, 48])])
    assert len(table.image_ids) == 6 and table.image_readable.all() and table.info.has_classes


def test_other_programs_read_the_files(tmp_path):
    from mmdet.datasets import ODVGDataset  # only after the plugin, which stands in for mmcv.ops

    for format in WRITERS:
        with label_dataset(format, format, CLASSES) as labels:
            labels.add(save_image(tmp_path / "a.jpg"), [[8, 12, 24, 36]], [CLASSES[2]])
    coco = COCO("coco/annotations/instances_default.json")
    (entry,) = coco.loadAnns(coco.getAnnIds())
    assert (
        entry["bbox"] == [8, 12, 16, 24] and coco.cats[entry["category_id"]]["name"] == CLASSES[2]
    )

    settings = yaml.safe_load(Path("yolo/data.yaml").read_text("utf-8"))
    assert list(settings["names"].values())[:5] == CLASSES[:5]
    assert Path("yolo", settings["val"]).is_dir()
    assert np.loadtxt("yolo/labels/train/a.txt").tolist() == [2, 0.25, 0.5, 0.25, 0.5]

    element = ElementTree.parse("voc/Annotations/a.xml").find("object")
    assert element.findtext("name") == CLASSES[2]
    assert [corner.text for corner in element.find("bndbox")] == ["9", "13", "24", "36"]

    files = {
        "ann_file": "annotations.jsonl",
        "label_map_file": "label_map.json",
        "return_classes": True,
    }
    odvg = ODVGDataset(data_root="odvg", data_prefix={"img": "images"}, **files).get_data_info(0)
    assert odvg["instances"] == [{"ignore_flag": 0, "bbox": [8, 12, 24, 36], "bbox_label": 2}]
    assert Path(odvg["img_path"]).is_file() and odvg["text"]["2"] == CLASSES[2]


def test_labels_replace_nothing_and_a_failure_leaves_nothing(tmp_path):
    write(tmp_path / "corrected/labels.txt", "hours of work")
    with pytest.raises(InputError, match="exists already"), label_dataset("corrected", "yolo", []):
        pass
    with pytest.raises(KeyboardInterrupt), label_dataset("out", "voc", ["dog"]) as labels:
        labels.add(save_image(tmp_path / "a.jpg"), [], [])
        raise KeyboardInterrupt
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.jpg", "corrected"]
