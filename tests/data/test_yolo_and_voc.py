import re
from pathlib import Path

import pytest
from helpers import rows_of, save_image, write

from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.utils.errors import InputError

LINE, CORNERS = "0 0.25 0.5 0.25 0.5", [8, 12, 24, 36]  # in a photo of 64 by 48


def names_by_split(table):
    paths = (table.image_paths.take(table.split_images(s)) for s in ("train", "val", "test"))
    return [[Path(path).stem for path in split] for split in paths]


def one_label_file(folder, text, settings="names: [dog, red_ball]", **photo):
    save_image(folder / "images/a.jpg", **photo)
    write(folder / "labels/a.txt", text)
    return write(folder / "data.yaml", settings)


@pytest.mark.parametrize(
    ("images", "labels", "settings"),
    [
        ("{}/images", "{}/labels", "train: ../train/images\nval: ../valid/images\nnc: 1"),
        ("images/{}", "labels/{}", "path: /gone\ntrain: [images/train]\nval: images/valid\ntest:"),
        ("images/{}", "labels/{}", "train: C:\\data\\images\\train\nval: /gone/images/valid"),
        ("images/{}/day", "labels/{}/day", "path: ./\ntrain: list.txt"),
        ("obj_{}_data", "obj_{}_data", None),
    ],
)
def test_yolo_layouts(tmp_path, images, labels, settings):
    root = tmp_path / "set"
    for split, name in (("train", "a"), ("train", "empty"), ("valid", "b"), ("test", "c")):
        save_image(root / images.format(split) / f"{name}.jpg")
        if name != "empty":
            write(root / labels.format(split) / f"{name}.txt", LINE)
    save_image(tmp_path / "train/images/another_dataset.jpg")
    write(root / "list.txt", "data/images/train/day/a.jpg\n./images/train/day/empty.jpg\n")
    if settings:
        write(root / "data.yaml", f"{settings}\nnames:\n  0: dog")
    else:
        write(root / "obj.names", "dog\n")
    table = open_table(root)
    assert rows_of(table) == [(f"{name}.jpg", "dog", CORNERS) for name in "abc"]
    assert names_by_split(table) == [["a", "empty"], ["b"], ["c"]] and table.info.has_classes


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ("\ufeff0.0\t0.25  0.5 0.25 5e-1 \r\n\r\n", ""),
        (f"{LINE} 0.93", ""),
        ("0 0.125 0.25 0.375 0.3 0.2 0.75", ""),
        (f"{LINE} 0.1 0.1 2 0.9 0.9 2", "kpt_shape: [2, 3]"),
    ],
    ids=["as typed", "with a score", "polygon", "pose"],
)
def test_yolo_lines(tmp_path, text, settings):
    table = open_table(one_label_file(tmp_path, text, f"names: [dog]\n{settings}"))
    assert rows_of(table) == [("a.jpg", "dog", CORNERS)]


def test_yolo_boxes_belong_to_the_upright_photo(tmp_path):
    table = open_table(one_label_file(tmp_path, LINE, orientation=6), with_images=False)
    assert table.boxes.tolist() == [[6, 16, 18, 48]]


def test_yolo_names_stay_text(tmp_path):
    text = "\n".join(f"{label}{LINE[1:]}" for label in range(3))
    table = open_table(one_label_file(tmp_path, text, "names: [no, 007, red_ball]"))
    assert list(table.phrases) == ["no", "007", "red ball"]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("\n0 16 24 16 24", "names: [dog]", "a.txt, line 2: the numbers must be fractions"),
        ("0 nan 0.5 0.2 0.2", "names: [dog]", "line 1: the numbers must be fractions"),
        ("0 0,25 0,5 0,25 0,5", "names: [dog]", "line 1: expected a class index"),
        ("0 0.25 0.5", "names: [dog]", "line 1: expected a class index"),
        ("1 0.25 0.5 0.25 0.5", "names: [dog]", "line 1: class 1 has no name"),
        (LINE, "nc: 2\nnames: [dog]", "`nc` is 2, but `names` has 1"),
        (LINE, "names: {0: , 1: cat}", "line 1: class 0 has no name"),
        (LINE, "nc: 1", "`names` must list the classes"),
        (LINE, "names: {0: dog, 0: cat}", "the key 0 stands twice"),
        (LINE, "names: [dog", "data.yaml, line 1: not valid YAML"),
    ],
)
def test_broken_yolo_names_the_place_and_the_cause(tmp_path, text, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        open_table(one_label_file(tmp_path, text, settings))


def test_yolo_without_names_or_without_labels(tmp_path):
    one_label_file(tmp_path, LINE).unlink()
    with pytest.raises(InputError, match="YOLO labels but no class names"):
        open_table(tmp_path)
    write(tmp_path / "classes.txt", "dog")
    (tmp_path / "labels").rename(tmp_path / "texts")
    with pytest.raises(InputError, match="no photo with a label file"):
        open_table(tmp_path)


def test_yolo_with_one_folder_for_train_and_val_is_unsplit(tmp_path):
    path = one_label_file(tmp_path, LINE, "train: images\nval: images\nnames: [dog]")
    save_image(tmp_path / "images/b.jpg")
    table = open_table(path)
    assert not table.info.has_split and sorted(table.image_splits) == [0, 1]
    assert len(table.boxes) == 1


def test_yolo_names_what_it_leaves_out_and_sees_changes(tmp_path):
    for name in ("train/images/a", "train/images/b", "test/images/withheld"):
        save_image(tmp_path / f"{name}.jpg")
    for name in ("a", "orphan"):
        write(tmp_path / f"train/labels/{name}.txt", LINE)
    write(tmp_path / "data.yaml", "val: gone\nnames: [dog]")
    summary = open_table(tmp_path).info.summary
    assert all(name in summary for name in ("withheld.jpg", "orphan.txt", "val: gone"))
    write(tmp_path / "train/labels/b.txt", LINE)
    assert len(open_table(tmp_path).boxes) == len(open_table(tmp_path / "train").boxes) == 2


def test_labels_beside_photos_do_not_take_in_other_folders(tmp_path):
    for name in ("a.jpg", "empty.jpg", "drawings/a_detections.jpg"):
        save_image(tmp_path / name)
    write(tmp_path / "a.txt", LINE)
    write(tmp_path / "classes.txt", "dog")
    assert [Path(path).stem for path in open_table(tmp_path).image_paths] == ["a", "empty"]


def test_yolo_with_its_photos_elsewhere(tmp_path):
    for split, name in (("train", "a"), ("val", "b")):
        save_image(tmp_path / f"photos/{name}.jpg")
        write(tmp_path / f"export/labels/{split}/{name}.txt", LINE)
    write(tmp_path / "export/data.yaml", "train: train.txt\nnames: [dog]")
    table = open_table(tmp_path / "export", images=tmp_path / "photos")
    assert names_by_split(table) == [["a"], ["b"], []] and len(table.boxes) == 2


def voc_object(name="dog", corners=(9, 13, 24, 36), extra=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    box = "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"<object><name>{name}</name>{extra}<bndbox>{box}</bndbox></object>"


def voc_file(path, *objects, photo="stale.jpg", size=(64, 48)):
    size = "<size><width>{}</width><height>{}</height></size>".format(*size)
    return write(
        path, f"<annotation><filename>{photo}</filename>{size}{''.join(objects)}</annotation>"
    )


@pytest.mark.parametrize(
    ("xml", "images"),
    [("Annotations", "JPEGImages"), ("{}", "{}"), ("{}/annotations", "{}/images")],
)
def test_voc_layouts(tmp_path, xml, images):
    for split, name in (("train", "a 1"), ("valid", "b"), ("test", "c")):
        save_image(tmp_path / images.format(split) / f"{name}.png")
        voc_file(tmp_path / xml.format(split) / f"{name}.xml", voc_object())
    if xml == "Annotations":
        for name, lines in (("trainval", "A\u00a01\nb"), ("val", "b.png\r\n"), ("test", "c\n")):
            write(tmp_path / f"ImageSets/Main/{name}.txt", lines)
    table = open_table(tmp_path)
    assert rows_of(table) == [(f"{name}.png", "dog", CORNERS) for name in ("a 1", "b", "c")]
    assert names_by_split(table) == [["a 1"], ["b"], ["c"]]


def test_voc_objects(tmp_path):
    save_image(tmp_path / "photo.jpg")
    save_image(tmp_path / "unlabelled.jpg")
    part = voc_object("head", (1, 1, 5, 5)).replace("object>", "part>")
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    objects = [
        voc_object(" salt &amp; pepper\n", (0, 1, "10.0", 1), part),
        voc_object(extra="<difficult>1</difficult>"),
        voc_object(extra=turn),
    ]
    voc_file(tmp_path / "a.xml", *objects, photo="photo.jpg", size=(0, 0))
    table = open_table(tmp_path)
    assert [row[1:] for row in rows_of(table)] == [
        ("salt & pepper", [0, 0, 10, 1]),
        ("dog", CORNERS),
        ("dog", [4, 16, 28, 32]),
    ]
    assert table.region_crowd.tolist() == [False, True, False]
    assert "unlabelled.jpg" in table.info.summary


def test_voc_without_a_val_list_gets_one_from_train(tmp_path):
    for name in "abcd":
        save_image(tmp_path / f"JPEGImages/{name}.jpg")
        voc_file(tmp_path / f"Annotations/{name}.xml", voc_object())
    write(tmp_path / "ImageSets/Main/trainval.txt", "a\nb\nc")
    write(tmp_path / "ImageSets/Main/test.txt", "d")
    train, val, test = names_by_split(open_table(tmp_path))
    assert (len(train), len(val), test) == (2, 1, ["d"])


@pytest.mark.parametrize(
    ("content", "size", "message"),
    [
        (voc_object(corners=(1, "2,5", 9, 9)), (64, 48), "object 1: <bndbox/ymin> must be a num"),
        ("<object><name>dog</name></object>", (64, 48), "object 1: <bndbox/xmin> must be a num"),
        (voc_object("a & b"), (64, 48), "a.xml: not valid XML"),
        (voc_object(), (128, 96), "it looks rescaled"),
    ],
    ids=range(4),
)
def test_broken_voc_names_the_place_and_the_cause(tmp_path, content, size, message):
    save_image(tmp_path / "a.jpg")
    voc_file(tmp_path / "a.xml", content, size=size)
    with pytest.raises(InputError, match=re.escape(message)):
        open_table(tmp_path)
