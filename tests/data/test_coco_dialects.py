"""COCO and ODVG as labelling tools and other projects write them."""

import numpy as np
import pytest
from helpers import rows_of, save_image, write

from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.queries import in_level, query_sets
from dbnet_mm.evaluation.matching import Detections, match_image
from dbnet_mm.utils.errors import InputError

BOX = {"image_id": 1, "category_id": 1, "bbox": [10, 20, 30, 10]}
CORNERS = [10, 20, 40, 30]


def coco(names, *annotations, categories=((1, "dog"),), **extra):
    return {
        "images": [{"id": i, "file_name": name, **extra} for i, name in enumerate(names, 1)],
        "categories": [{"id": id, "name": name} for id, name in categories],
        "annotations": [BOX | changes for changes in annotations or [{}]],
    }


def test_one_id_for_two_classes_is_refused(tmp_path):
    path = write(tmp_path / "a.json", coco(["a.jpg"], categories=[(1, "dog"), (1, "cat")]))
    with pytest.raises(InputError, match="id 1 stands for both 'dog' and 'cat'"):
        open_table(path)
    write(tmp_path / "label_map.json", '{"0": "dog", "0": "cat"}')
    with pytest.raises(InputError, match="id 0 stands for both"):
        open_table(write(tmp_path / "a.jsonl", {"filename": "a.jpg"}))


def test_cvat_turns_boxes_and_marks_masks_as_crowds(tmp_path):
    save_image(tmp_path / "images/default/a.jpg")
    mask = {"iscrowd": 1, "segmentation": {"counts": [1, 2], "size": [48, 64]}}
    entries = [
        {"attributes": {"occluded": False, "rotation": 90.0}},
        {"attributes": {"rotation": 45}},
        mask | {"attributes": {"occluded": False}},
        mask | {"attributes": {"occluded": False, "is_crowd": True}},
        mask,
    ]
    write(tmp_path / "annotations/instances_default.json", coco(["a.jpg"], *entries))
    table = open_table(tmp_path)
    half = 20 / 2**0.5
    turned = [[20, 10, 30, 40], [25 - half, 25 - half, 25 + half, 25 + half]]
    np.testing.assert_allclose(table.boxes[:2], turned, atol=1e-5)
    assert table.region_crowd.tolist() == [False, False, False, True, True]
    assert "(neither true nor false): 2" in table.info.summary


def test_paths_on_a_server_are_found_by_their_ends_where_those_differ(tmp_path):
    names = ["..\\media\\upload\\a.jpg", "/srv/x/b.jpg", "/srv/y/b.jpg", "c.jpg", "old/c.jpg"]
    files = ["a.jpg", "x/b.jpg", "y/b.jpg", "c.jpg"]
    photos = [str(save_image(tmp_path / "photos" / name)) for name in files]
    table = open_table(write(tmp_path / "result.json", coco(names)), images=tmp_path / "photos")
    assert list(table.image_paths)[:4] == photos
    assert table.image_readable.tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(
    ("file", "photos"),
    [
        ("{}/_annotations.coco.json", "{}"),
        ("annotations/instances_{}.json", "images/{}"),
        ("annotations/instances_{}2017.json", "{}2017"),
        ("{}.json", "{}"),
    ],
)
def test_a_file_for_each_split(tmp_path, file, photos):
    for split, label in (("train", 1), ("valid", 2), ("test", 3)):
        save_image(tmp_path / photos.format(split) / "a.jpg")
        categories = [(0, "animals"), (label, "dog")]
        content = coco(["a.jpg"], {"category_id": label}, categories=categories)
        write(tmp_path / file.format(split), content)
    if "2017" in file:
        write(tmp_path / "annotations/captions_train2017.json", {"images": []})
    table = open_table(tmp_path)
    assert rows_of(table) == [("a.jpg", "dog", CORNERS)] * 3 and list(table.phrases) == ["dog"]
    assert len(set(table.image_ids)) == 3 and table.info.has_split and table.info.has_classes
    for split in ("train", "val", "test"):
        (path,) = table.image_paths.take(table.split_images(split))
        assert split in path.removeprefix(str(tmp_path))


def test_two_files_of_no_split_are_not_joined(tmp_path):
    for name in ("old", "new"):
        write(tmp_path / f"{name}.json", coco(["a.jpg"]))
    with pytest.raises(InputError, match=r"several annotation files \(new.json, old.json\)"):
        open_table(tmp_path)


@pytest.mark.parametrize(
    ("source", "spans", "expected"),
    [
        ("coco", [[2, 5]], ["a dog on left"]),
        ("coco", [[2, 5], [19, 22]], ["a dog on left", "the pet by the door"]),
        ("vg", [[0, 1], [2, 5], [15, 22]], ["a dog", "the pet"]),
    ],
)
def test_mdetr_mixed(tmp_path, source, spans, expected):
    save_image(tmp_path / "a.jpg")
    image = {"caption": "a dog on left. the pet by the door", "dataset_name": "mixed"}
    content = coco(["a.jpg"], {"tokens_positive": spans}, data_source=source, **image)
    table = open_table(write(tmp_path / "a.json", content))
    assert rows_of(table) == [("a.jpg", phrase, CORNERS) for phrase in expected]
    assert not table.info.has_classes


def test_goldg_lists_the_names_of_a_box(tmp_path):
    save_image(tmp_path / "a.jpg")
    regions = [{"bbox": CORNERS, "phrase": ["A dog", "The pet"]}]
    path = write(tmp_path / "a.jsonl", {"filename": "a.jpg", "grounding": {"regions": regions}})
    assert rows_of(open_table(path)) == [("a.jpg", p, CORNERS) for p in ("a dog", "the pet")]


@pytest.fixture
def lvis(tmp_path):
    """Dogs are labelled in full in 1, in part in 2, absent in 3, and not looked for in 4."""
    images = [
        {"id": i, "width": 64, "height": 48, "coco_url": f"http://example.org/val2017/{i}.jpg"}
        | {"neg_category_ids": [1] * (i == 3), "not_exhaustive_category_ids": [1] * (i == 2)}
        for i in range(1, 5)
    ]
    for i in range(1, 5):
        save_image(tmp_path / f"val2017/{i}.jpg")
    entries = {}, {"image_id": 2}, {"image_id": 4, "category_id": 2}
    content = coco([], *entries, categories=[(1, "dog"), (2, "red_ball")]) | {"images": images}
    write(tmp_path / "annotations/lvis_v1_val.json", content)
    return tmp_path


def test_lvis_asks_only_what_was_looked_for(lvis):
    table = open_table(lvis)
    sets = query_sets(table, np.arange(4), 2)
    asked = [table.phrases.take(sets.phrases[i]) for i in range(4)]
    assert asked == [["dog"], ["dog"], ["dog"], ["red ball"]]
    assert all(in_level(sets.levels, 2))

    boxes, scores = np.array([[50, 0, 60, 10], CORNERS], "f4"), np.array([0.9, 0.8], "f4")
    detections = Detections(np.array([0, 2]), boxes, scores)
    full, partial = (match_image(sets.of_image(i), detections) for i in (0, 1))
    assert len(full.scores) == 2 and partial.scores.tolist() == [scores[1]]


def test_lvis_trains_on_no_negative_that_was_not_verified(lvis):
    def ignored(sample):
        rows = sample["gt_ignore_flags"]
        assert (sample["gt_bboxes"][rows] == [0, 0, 64, 48]).all()
        return {sample["text"][label] for label in sample["gt_bboxes_labels"][rows]}

    dataset = VisualGenomePhraseDataset(str(lvis), "all")
    assert list(map(ignored, dataset)) == [{"red ball"}, {"dog", "red ball"}, {"red ball"}, {"dog"}]
