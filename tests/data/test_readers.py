import json
import random
import re
from collections import Counter

import pytest
from helpers import rows_of, save_image, write, write_genome

from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.utils.errors import InputError

EXPECTED = [
    ("a.jpg", "a dog", [1, 2, 11, 22]),
    ("a.jpg", "red ball", [5, 5, 9, 9]),
    ("b.jpg", "a dog", [0, 0, 30, 30]),
]


@pytest.fixture
def photos(tmp_path):
    for name in "abc":
        save_image(tmp_path / "images" / f"{name}.jpg")
    return tmp_path


def odvg_line(name, *regions, **extra):
    regions = [{"phrase": phrase, "bbox": box} for phrase, box in regions]
    record = {"filename": name, "width": 64, "height": 48, "grounding": {"regions": regions}}
    return json.dumps(record | extra)


def coco(annotations, **extra):
    images = [
        {"id": i, "file_name": f"{n}.jpg", "width": 64, "height": 48} for i, n in enumerate("abc")
    ]
    categories = [{"id": 7, "name": "A dog"}, {"id": 9, "name": "red_ball"}]
    return {"images": images, "annotations": annotations, "categories": categories} | extra


def test_genome_version_1_0_in_two_folders(tmp_path):
    big = 2**40
    region = {"id": 5, "image": 1, "phrase": "A dog.", "x": 1, "y": 2, "width": 10, "height": 20}
    write(
        tmp_path / "region_descriptions_v1.json", [{"id": i, "regions": [region]} for i in (1, big)]
    )
    write(tmp_path / "image_data_v1.json", [{"id": 1, "width": 64, "height": 48, "coco_id": None}])
    save_image(tmp_path / "VG_100K" / "1.jpg")
    write(tmp_path / "VG_100K" / f"{big}.jpg", "")
    save_image(tmp_path / "VG_100K_2" / f"{big}.JPG")
    table = open_table(tmp_path)
    assert rows_of(table) == [(name, "a dog", [1, 2, 11, 22]) for name in ("1.jpg", f"{big}.JPG")]
    assert table.image_ids.tolist() == [1, big] and table.image_readable.all()


def test_genome_as_people_save_it(tmp_path):
    folder = write_genome(tmp_path / "mes données", {1: [("a dog", 1, 2, 10, 20)], 2: []})
    region = {"phrase": "a dog", "x": "1", "y": 2.0, "width": 10.0, "height": "20"}
    entries = [{"image_id": "1", "regions": [region]}, {"id": 2.0, "regions": []}]
    write(
        folder / "region_descriptions.json",
        "\ufeff" + json.dumps(entries, indent=1).replace("\n", "\r\n"),
    )
    write(folder / "splits.json", '\ufeff{"Train": ["1"], "validation": [2.0]}\n\n')
    table = open_table(folder)
    assert rows_of(table) == [("1.jpg", "a dog", [1, 2, 11, 22])]
    assert table.image_splits.tolist() == [0, 1]


def test_odvg_merges_the_records_of_a_photo(photos):
    lines = [
        odvg_line("a.jpg", ("A dog", [1, 2, 11, 22])),
        "",
        odvg_line("b.JPG", ("a dog", [[0, 0, 30, 30]])),
        odvg_line(".\\a.jpg", ("red ball", [5, 5, 9, 9]), ("a dog.", [1, 2, 11, 22])),
        odvg_line("c.jpg"),
    ]
    table = open_table(write(photos / "data.jsonl", "\ufeff" + "\r\n".join(lines)))
    assert rows_of(table) == EXPECTED and len(table.image_ids) == 3
    assert "counted once): 1" in table.info.summary


def test_odvg_detection_with_a_label_map(photos):
    instances = [
        {"bbox": [1, 2, 11, 22], "label": 0},
        {"bbox": [5, 5, 9, 9], "category": "red ball"},
    ]
    path = write(photos / "d.jsonl", {"filename": "a.jpg", "detection": {"instances": instances}})
    with pytest.raises(InputError, match="line 1: label 0 has no name"):
        open_table(path)
    write(photos / "label_map.json", {"0": "a dog"})
    assert rows_of(open_table(photos)) == EXPECTED[:2]


def test_coco_with_a_crowd(photos):
    annotations = [
        {"image_id": 0, "category_id": 7, "bbox": [1, 2, 10, 20]},
        {"image_id": "1", "category_id": "7", "bbox": [0, 0, 30, 30], "iscrowd": 1.0},
        {"image_id": 0, "category_id": 9, "bbox": [5, 5, 4, 4], "iscrowd": 0},
    ]
    table = open_table(write(photos / "annotations" / "instances.json", coco(annotations)))
    assert rows_of(table) == EXPECTED and table.region_crowd.tolist() == [False, False, True]


def test_mdetr_spans_and_referring_expressions(photos):
    captions = [("a", "A dog and a red ball", "flickr"), ("b", "a dog", "refcoco+")]
    images = [
        {
            "id": i,
            "file_name": f"{name}.jpg",
            "height": "48",
            "width": "64",
            "caption": c,
            "dataset_name": d,
        }
        for i, (name, c, d) in enumerate(captions)
    ]
    annotations = [
        {"image_id": 0, "bbox": [1, 2, 10, 20], "tokens_positive": [[0, 1], [2, 5]]},
        {"image_id": 0, "bbox": [5, 5, 4, 4], "tokens_positive": [[12, 20]]},
        {"image_id": 1, "bbox": [0, 0, 30, 30], "tokens_positive": [[2, 5]]},
    ]
    path = write(photos / "grounding.json", {"images": images, "annotations": annotations})
    assert rows_of(open_table(path)) == EXPECTED


@pytest.mark.parametrize("id_name", ["phrase_id", "categ_id"])
def test_protocol_files_keep_ids_frequencies_and_queries(tmp_path, id_name):
    box = {"x": 1, "y": 2, "width": 10, "height": 20}
    annotations = {
        "im2rid": {"4": [40], "5": 50},
        "rid2r": {"40": box | {id_name: 3}, "50": box | {id_name: 1}},
        "tid2p": {"3": "a dgo .", "1": "sky ."},
    }
    name = "region_description.json" if id_name == "categ_id" else "test_region_description.json"
    write(tmp_path / name, annotations)
    write(tmp_path / "subset_splits.json", {"train": [], "val": [], "test": [5, 4]})
    write(tmp_path / "freq.json", {"freq": [9, 8, 7]})
    write(tmp_path / "level1_im2p.json", {"4": [3], "5": [3]})
    table = open_table(tmp_path, spelling=True, with_images=False)
    assert list(table.phrases) == ["sky", "a dgo"] and table.phrase_ids.tolist() == [1, 3]
    assert table.phrase_frequency.tolist() == [9, 7]
    assert table.level1_queries.values.tolist() == [1, 1]


@pytest.mark.parametrize("seed", range(4))
def test_all_formats_give_the_same_rows(tmp_path, seed):
    rng = random.Random(seed)
    texts = ['a "dog"', "café", "猫", "back\\slash", "x"]
    regions = {
        i: list({(rng.choice(texts), *(rng.randint(1, 20) for _ in range(4))) for _ in range(i)})
        for i in range(1, 6)
    }
    genome = open_table(write_genome(tmp_path, regions))
    flat = [(i, *region) for i in regions for region in regions[i]]
    rng.shuffle(flat)
    lines = [odvg_line(f"{i}.jpg", (p, [x, y, x + w, y + h])) for i, p, x, y, w, h in flat]
    as_coco = {
        "images": [{"id": i, "file_name": f"{i}.jpg"} for i in regions],
        "categories": [{"id": n, "name": text} for n, text in enumerate(texts)],
        "annotations": [
            {"image_id": i, "category_id": texts.index(p), "bbox": b} for i, p, *b in flat
        ],
    }
    for path in (
        write(tmp_path / "o.jsonl", "\n".join(lines)),
        write(tmp_path / "c.json", as_coco),
    ):
        assert Counter(map(str, rows_of(open_table(path)))) == Counter(map(str, rows_of(genome)))
    assert len(rows_of(genome)) == len(flat)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", odvg_line("a.jpg") + "\n{oops", "d.jsonl, line 2: not valid JSON"),
        ("d.jsonl", odvg_line("a.jpg", ("dog", [1, 2, 3])), "line 1: the bbox of 'dog'"),
        ("d.jsonl", '{"width": 3}', "line 1: Object missing required field `filename`"),
        ("d.jsonl", odvg_line("a.jpg", ("dog", [0.1, 0.1, 0.5, 0.5])), "Give them in pixels"),
        ("d.jsonl", odvg_line("a.jpg", ("dog", [1, 1, "nan", 5])), "line 1, image a.jpg"),
        ("d.jsonl", odvg_line("a.jpg", ("x" * 2001, [1, 1, 5, 5])), "limit of 2,000 characters"),
        ("d.jsonl", odvg_line("a.jpg", ("x", [[1, 1, 5, 5]] * 5001)), "limit of 5,000 regions"),
        ("d.jsonl", odvg_line("nowhere.jpg"), "none of its 1 images can be read"),
        ("d.jsonl", odvg_line("a.jpg", width=48, height=64), "64x48; it looks rotated"),
        ("d.jsonl", odvg_line("a.jpg", width=128, height=96), "64x48; it looks rescaled"),
        ("d.json", "", "d.json is empty"),
        ("d.json", '[\n{"id": 1,\n "regions": [}]', "d.json, line 3: not valid JSON"),
        ("d.json", [{"id": 1, "regions": [{"phrase": "a", "x": None}]}], "$[0].regions[0].x"),
        ("d.json", coco([{"image_id": 5, "bbox": [1, 1, 2, 2]}]), "entry 0: there is no image"),
        ("d.json", coco([{"image_id": 1, "category_id": 1, "bbox": [1] * 4}]), "no named category"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_broken_files_name_the_place_and_the_cause(photos, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        open_table(write(photos / name, content))


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"train": [1], "val": [1]}, "image 1 is in both train and val"),
        ({"tarin": [1]}, "unknown split 'tarin'"),
        ({"train": [9]}, "none of its images"),
    ],
)
def test_broken_split_files(tmp_path, splits, message):
    with pytest.raises(InputError, match=message):
        open_table(write_genome(tmp_path, {1: []}, splits))


def test_a_missing_genome_says_what_goes_where(tmp_path):
    with pytest.raises(InputError, match=r"(?s)region_descriptions.json.*VG_100K.*https://"):
        open_table(tmp_path / "visual_genome")


@pytest.mark.parametrize("name", ["nowhere", ".", "labelme.json", "tasks.json", "cvat.xml"])
def test_an_unknown_layout_gets_the_list_of_formats(tmp_path, name):
    write(tmp_path / "labelme.json", {"shapes": [], "imagePath": "a.jpg"})
    write(tmp_path / "tasks.json", [{"id": 1, "data": {"image": "a.jpg"}}])
    write(tmp_path / "cvat.xml", "<annotations><image/></annotations>")
    with pytest.raises(InputError, match=r"(?s)COCO.*YOLO.*VOC.*ODVG") as error:
        open_table(tmp_path / name)
    assert "VG_100K" not in str(error.value)


def test_the_digest_keeps_its_released_value(tmp_path):
    table = open_table(write_genome(tmp_path, {1: [("a dog", 1, 2, 10, 20)], 7: []}))
    assert table.info.digest == "a90d870a997eec151ef7f075324218cb"
