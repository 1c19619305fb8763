"""Sources that are wrong as a whole stop the run. Honest ones with a few odd records do not."""

import json

import numpy as np
import pytest
from helpers import reference_file, rows_of, save_image, write, write_genome

from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.utils.errors import InputError

DOG = "a dog", 1, 2, 10, 20
SIZE = np.array([64, 48])


def honest_boxes(count, seed=0):
    rng = np.random.default_rng(seed)
    sides = rng.integers(4, SIZE // 2, (count, 2))
    low = rng.integers(0, SIZE - sides)
    return np.hstack([low, low + sides])


def in_form(boxes, form):
    low, high = boxes[:, :2], boxes[:, 2:]
    forms = {"corners": (low, high), "size": (low, high - low)}
    return np.hstack(forms.get(form, ((low + high) / 2, high - low)))


def one_photo(folder, format, numbers):
    """A source whose file holds ``numbers`` as they are, whatever form the format expects."""
    save_image(folder / "images/1.jpg")
    numbers = np.asarray(numbers).tolist()
    if format == "genome":
        return write_genome(folder, {1: [("dog", *row) for row in numbers]})
    if format == "odvg":
        regions = [{"phrase": "dog", "bbox": row} for row in numbers]
        return write(folder / "a.jsonl", {"filename": "1.jpg", "grounding": {"regions": regions}})
    if format == "yolo":
        rows = np.divide(numbers, np.tile(SIZE, 2))
        write(folder / "labels/1.txt", "\n".join("0 {} {} {} {}".format(*row) for row in rows))
        return write(folder / "data.yaml", "names: [dog]")
    content = {
        "images": [{"id": 1, "file_name": "1.jpg"}],
        "categories": [{"id": 1, "name": "dog"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": row} for row in numbers],
    }
    return write(folder / "a.json", content)


@pytest.mark.parametrize(
    ("format", "form", "count", "message"),
    [
        ("odvg", "size", 10, "look like x, y, width, height, but ODVG takes corners"),
        ("odvg", "centre", 50, "look like centre x"),
        ("coco", "corners", 10, "look like corners"),
        ("coco", "centre", 100, "look like centre x"),
        ("genome", "corners", 10, "look like corners"),
        ("yolo", "corners", 50, "look like corners"),
    ],
)
def test_boxes_in_another_form_stop_the_run(tmp_path, format, form, count, message):
    with pytest.raises(InputError, match=message):
        open_table(one_photo(tmp_path, format, in_form(honest_boxes(count), form)))


@pytest.mark.parametrize("seed", range(12))
def test_honest_boxes_pass_though_a_third_pass_the_edge(tmp_path, seed):
    boxes = honest_boxes([1, 3, 10, 60][seed % 4], seed)
    past = boxes[::3]
    past[:, 0], past[:, 2] = 50, 72
    format, form = [("coco", "size"), ("odvg", "corners"), ("yolo", "centre")][seed % 3]
    table = open_table(one_photo(tmp_path, format, in_form(boxes, form)))
    assert set(map(tuple, table.boxes.tolist())) == set(map(tuple, boxes.tolist()))


def test_fractions_stop_the_run_though_one_box_passes_1(tmp_path):
    with pytest.raises(InputError, match="fractions of the image"):
        open_table(one_photo(tmp_path, "coco", [[0.1, 0.2, 0.3, 0.3], [0.8, 0.7, 0.3, 0.4]]))


def test_a_stray_box_in_fractions_is_left_out_and_named(tmp_path):
    table = open_table(one_photo(tmp_path, "coco", [[0.1, 0.2, 0.3, 0.3], *[[0, 0, 1, 1]] * 2]))
    assert len(table.boxes) == 2 and "fractions of the image (left out): 1" in table.info.summary


def test_boxes_for_larger_photos_stop_the_run_though_no_size_is_recorded(tmp_path):
    with pytest.raises(InputError, match="mostly outside their images"):
        open_table(one_photo(tmp_path, "coco", in_form(honest_boxes(10) * 4, "size")))


@pytest.mark.parametrize(("resized", "passes"), [(2, True), (3, False), (10, False)])
def test_genome_may_have_a_few_wrong_sizes_only(tmp_path, resized, passes):
    write_genome(tmp_path, {i: [DOG] for i in range(10)})
    for i in range(resized):
        save_image(tmp_path / f"images/{i}.jpg", 32, 24)
    if passes:
        assert "(the decoded size is used): 2" in open_table(tmp_path).info.summary
    else:
        with pytest.raises(InputError, match=f"boxes of {resized} images would be misplaced"):
            open_table(tmp_path)


def test_most_photos_missing_stops_the_run_unless_whole_splits_are(tmp_path):
    write_genome(tmp_path, {i: [DOG] for i in range(10)})
    for i in range(8):
        (tmp_path / f"images/{i}.jpg").unlink()
    with pytest.raises(InputError, match="only 2 of its 10 images can be read"):
        open_table(tmp_path)
    write(tmp_path / "splits.json", {"train": list(range(9)), "test": [9]})
    with pytest.raises(InputError, match="only 1 of the train split's 9 images"):
        open_table(tmp_path)
    write(tmp_path / "splits.json", {"train": list(range(8)), "test": [8, 9]})
    assert open_table(tmp_path).image_readable.sum() == 2


def test_a_test_photo_that_copies_a_training_photo_is_named(tmp_path):
    write_genome(tmp_path, {i: [DOG] for i in (1, 2, 3)}, {"train": [1], "test": [2, 3]})
    save_image(tmp_path / "images/2.jpg", orientation=1)
    (tmp_path / "images/3.jpg").write_bytes((tmp_path / "images/1.jpg").read_bytes())
    assert f"training images: 1\n    {tmp_path}/images/3.jpg" in open_table(tmp_path).info.summary


def numbered_photos(folder, with_ids):
    """The photos 3.jpg, 1.jpg and 2.jpg, in that order, which gives them the ids 1, 2 and 3."""
    names = [save_image(folder / f"{n}.jpg").name for n in (3, 1, 2)]
    if not with_ids:
        return write(folder / "a.jsonl", "\n".join(json.dumps({"filename": n}) for n in names))
    images = [{"id": i, "file_name": name} for i, name in enumerate(names, 1)]
    return write(folder / "a.json", {"images": images, "annotations": []})


@pytest.mark.parametrize(
    ("with_ids", "keys", "expected"),
    [
        (False, ["1"], ["1.jpg"]),
        (False, [1], ["1.jpg"]),
        (True, [1], ["3.jpg"]),
        (True, ["1.jpg", 3], ["1.jpg", "2.jpg"]),
        (True, ["./1.jpg"], ["1.jpg"]),
    ],
)
def test_numbers_in_a_split_file_are_ids_only_where_there_are_ids(
    tmp_path, with_ids, keys, expected
):
    write(tmp_path / "splits.json", {"test": keys})
    table = open_table(numbered_photos(tmp_path, with_ids))
    assert table.image_paths.take(table.split_images("test")) == [
        str(tmp_path / name) for name in expected
    ]
    assert f"in no split (not used): {3 - len(keys)}" in table.info.summary


def test_a_split_file_may_spell_a_name_as_another_system_does(tmp_path):
    save_image(tmp_path / "caf\u00e9 1.JPG")
    write(tmp_path / "splits.json", {"test": ["cafe\u0301\u00a01.jpg"]})
    table = open_table(write(tmp_path / "a.jsonl", {"filename": "caf\u00e9 1.JPG"}))
    assert len(table.split_images("test")) == 1


def test_a_key_that_is_one_photos_id_and_anothers_name_is_refused(tmp_path):
    write(tmp_path / "splits.json", {"test": ["1"]})
    with pytest.raises(InputError, match="'1' is the id of 3.jpg and the name of 1.jpg"):
        open_table(numbered_photos(tmp_path, True))


def test_a_split_that_stands_twice_in_its_file_keeps_both_lists(tmp_path):
    write(tmp_path / "splits.json", '{"test": [1], "test": [2]}')
    assert len(open_table(numbered_photos(tmp_path, True)).split_images("test")) == 2


@pytest.mark.parametrize(
    ("name", "splits", "regions"),
    [
        ("aquarium", [60, 20, 50], 1022),
        ("thermal", [50, 15, 20], 107),
        ("bccd", [40, 15, 25], 1041),
        ("coco", [120, 15, 15], 1201),
        ("vg_sample", [64, 15, 15], 340),
    ],
)
def test_real_datasets_pass(name, splits, regions):
    table = open_table(reference_file(f"data/{name}"))
    assert np.bincount(table.image_splits).tolist() == splits and len(rows_of(table)) == regions
