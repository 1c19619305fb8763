import itertools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import rows_of, save_image, write, write_genome
from mmengine.structures import InstanceData
from scipy.io import savemat

from dbnet_mm import plugin  # noqa: F401
from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.data.proposals import ProposalStore, read_edgeboxes
from dbnet_mm.data.sampler import ResumableSampler
from dbnet_mm.data.tables import cache
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.data.tables.queries import in_level, query_sets
from dbnet_mm.data.transforms import PhraseSafeFlip
from dbnet_mm.utils.errors import InputError

DOG = "a dog", 1, 2, 10, 20


@pytest.fixture
def dirty(tmp_path):
    regions = [
        ("over", -5, 40, 20, 20),
        ("flat", 1, 1, 0, 5),
        (" . ", 1, 1, 5, 5),
        ("far", 0, -90, 5, 5),
    ]
    images = {1: regions} | {i: [DOG] for i in (2, 3, 4, 5)} | {6: []}
    write_genome(tmp_path, images, {"train": list(images)})
    (tmp_path / "images/2.jpg").unlink()
    (tmp_path / "images/3.jpg").write_bytes((tmp_path / "images/3.jpg").read_bytes()[:900])
    save_image(tmp_path / "images/4.jpg", 32, 24)
    save_image(tmp_path / "images/5.jpg", orientation=6)
    return tmp_path


def test_the_report_names_everything(dirty):
    report = Path(open_table(dirty).info.folder, "report.txt").read_text()
    for expected in (
        "2.jpg: no such file",
        "3.jpg: cannot be decoded",
        "4.jpg: recorded as 64x48 but decodes to 32x24",
        "rotation is ignored): 1",
        "Empty boxes (left out): 1\n    region 101, image 1.jpg: 'flat'",
        "Empty phrases (left out): 1\n    region 102",
        "outside their image (not trained on): 1\n    region 103",
        "(clipped for training): 1",
        "no regions (kept as negatives): 1\n    6.jpg",
    ):
        assert expected in report


def test_training_clips_boxes_and_testing_does_not(dirty):
    train = VisualGenomePhraseDataset(str(dirty))
    assert [sample["img_id"] for sample in train] == [1, 4, 5, 6]
    assert train[0]["text"] == ["over"] and train[0]["gt_bboxes"].tolist() == [[0, 40, 15, 48]]
    assert [train[i]["ori_shape"] for i in (1, 2)] == [(24, 32), (48, 64)]
    test = VisualGenomePhraseDataset(str(dirty), test_mode=True)
    assert test[0]["queries"].boxes[0].tolist() == [-5, 40, 15, 60]
    assert ["image_error" in sample for sample in test] == [False, True, True, False, False, False]


def test_an_image_that_vanishes_during_training_is_replaced(dirty):
    dataset = VisualGenomePhraseDataset(str(dirty))
    (dirty / "images/1.jpg").unlink()
    assert dataset[0]["img_id"] == 4


def test_the_cache_is_rebuilt_only_when_something_changes(tmp_path, monkeypatch):
    builds, build = [], cache.build_table
    monkeypatch.setattr(cache, "build_table", lambda *a: builds.append(a) or build(*a))
    write_genome(tmp_path, {1: [DOG], 2: [DOG]})
    before = sorted(tmp_path.rglob("*"))
    open_table(tmp_path)
    table = open_table(tmp_path)
    assert len(builds) == 1 and sorted(tmp_path.rglob("*")) == before

    file = tmp_path / "region_descriptions.json"
    stat = file.stat()
    file.write_text(file.read_text().replace("dog", "cat"))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert list(open_table(tmp_path).phrases) == ["a cat"] and list(table.phrases) == ["a dog"]
    (tmp_path / "images/2.jpg").unlink()
    assert open_table(tmp_path).image_readable.tolist() == [True, False]
    Path(table.info.folder, "boxes.npy").write_bytes(b"damaged")
    assert len(open_table(tmp_path).boxes) == 2
    open_table(tmp_path, seed=1)
    assert len(builds) == 5


def test_preparing_twice_at_once_after_a_kill(tmp_path):
    write_genome(tmp_path, {i: [DOG] for i in range(1, 200)})
    die = "import os, numpy; numpy.save = lambda *a: os._exit(9); import dbnet_mm.__main__"
    assert subprocess.run([sys.executable, "-c", die, "prepare", tmp_path]).returncode == 9
    command = [sys.executable, "-m", "dbnet_mm", "prepare", tmp_path]
    assert [p.wait() for p in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    table = open_table(tmp_path)
    assert len(rows_of(table)) == 199
    assert not list(Path(table.info.folder).parent.glob(".draft*"))


def test_the_seeded_split_ignores_record_order(tmp_path):
    splits = []
    for name, ids in (("a", range(1, 31)), ("b", range(30, 0, -1))):
        table = open_table(write_genome(tmp_path / name, {i: [DOG] for i in ids}))
        splits.append(dict(zip(table.image_ids, table.image_splits, strict=True)))
    assert splits[0] == splits[1]
    assert "at random with seed 0: 24 train, 3 val, 3 test" in table.info.summary


def test_query_sets_follow_the_papers_rules(tmp_path):
    present = {"rare": 1, "usual": 6, "frequent": 40, "the sky": 5}
    images = {i: [(p, 1, 1, 5, 5) for p, n in present.items() if i % 60 < n] * 2 for i in range(60)}
    table = open_table(write_genome(tmp_path, images), with_images=False)

    def images_by_phrase(level, seed=0):
        sets = query_sets(table, np.arange(60), 2, seed)
        asked = {phrase: set() for phrase in present}
        for queries in map(sets.of_image, range(60)):
            for phrase_id in queries.phrase_ids[in_level(queries.levels, level)]:
                asked[table.phrases[phrase_id - 1]].add(queries.image_id)
        return asked

    level0, level1, level2 = map(images_by_phrase, range(3))
    assert level0 == {phrase: set(range(n)) for phrase, n in present.items()}
    assert [len(level1[p]) for p in present] == [2, 12, 60, 0]
    assert [len(level2[p]) for p in present] == [21, 36, 60, 0]
    assert all(level0[p] <= level1[p] <= level2[p] for p in ("rare", "usual"))
    assert images_by_phrase(2, seed=1) != level2


def test_outside_phrases_come_from_the_training_split_only(tmp_path):
    images = {1: [DOG, DOG], 2: [("held out", 1, 1, 5, 5)]}
    dataset = VisualGenomePhraseDataset(
        str(write_genome(tmp_path, images, {"train": [1], "val": [2]}))
    )
    assert dataset.phrase_counts().tolist() == [2, 0]


def test_the_sampler_starts_anywhere():
    sampler = ResumableSampler(range(7), seed=3)
    stream = list(itertools.islice(sampler, 30))
    assert sorted(index for index, _ in stream[7:14]) == list(range(7))
    sampler.start = 17
    assert list(itertools.islice(sampler, 13)) == stream[17:]


@pytest.mark.parametrize(
    ("text", "box"), [("a dog", [53, 2, 63, 22]), ("left dog", [1, 2, 11, 22])]
)
def test_flipping_spares_left_and_right(text, box):
    image = np.zeros((48, 64, 3), np.uint8)
    image[2:22, 1:11] = 1
    results = {"img": image, "text": [text], "gt_bboxes": np.array([[1, 2, 11, 22]], "f4")}
    results = PhraseSafeFlip(1.0)(results)
    assert results["gt_bboxes"].tolist() == [box] and results["img"][2:22, box[0] : box[2]].all()


@pytest.mark.parametrize(
    "variables",
    [
        {"bbs": [[11, 21, 5, 6], [1, 1, 10, 20]]},
        {"anything": [[1, 1, 10, 20, 0.1], [11, 21, 5, 6, 0.9]]},
        {"boxes": [[1, 1, 10, 20], [11, 21, 5, 6]], "box_scores": [[0.1], [0.9]]},
    ],
)
def test_edgebox_files(tmp_path, variables):
    savemat(tmp_path / "7.mat", variables)
    assert read_edgeboxes(tmp_path / "7.mat").tolist() == [[10, 20, 15, 26], [0, 0, 10, 20]]
    with pytest.raises(InputError, match="no proposals for 1 images: 8.mat"):
        ProposalStore(tmp_path).require([7, 8], ["7.jpg", "8.jpg"])


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("kind", [dict, InstanceData])
def test_mmdet_proposal_files(tmp_path, kind, protocol):
    entry = kind(bboxes=np.array([[0, 0, 5, 5], [1, 1, 9, 9]], "f4"), scores=np.array([0.2, 0.7]))
    (tmp_path / "p.pkl").write_bytes(pickle.dumps({"images/7.jpg": entry}, protocol))
    boxes = ProposalStore(tmp_path / "p.pkl").get(7, "/data/images/7.jpg")
    assert boxes.tolist() == [[1, 1, 9, 9], [0, 0, 5, 5]]


def test_a_proposal_file_runs_no_code(tmp_path):
    path = write(tmp_path / "p.pkl", "cos\nmkdir\n(S'ran'\ntR.")
    with pytest.raises(InputError, match="os.mkdir, which could run code"):
        ProposalStore(path)
    assert not Path("ran").exists()


def test_a_copied_photo_keeps_its_digest(tmp_path):
    write_genome(tmp_path, {i: [DOG] for i in range(1, 6)})
    save_image(tmp_path / "images/1.jpg", orientation=1)
    (tmp_path / "images/2.jpg").write_bytes((tmp_path / "images/1.jpg").read_bytes())
    (tmp_path / "images/5.jpg").unlink()
    first, copy, other, _, missing = open_table(tmp_path).image_digests
    assert first == copy != other and missing == 0
