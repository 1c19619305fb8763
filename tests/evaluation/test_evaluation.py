import json
import shutil

import numpy as np
import pytest
from helpers import ROOT, plain_iou, random_boxes, run, write

from dbnet_mm.apis.evaluate import evaluate
from dbnet_mm.data.tables.columns import offsets_of
from dbnet_mm.data.tables.queries import ImageQueries
from dbnet_mm.evaluation import ranking
from dbnet_mm.evaluation.matching import Detections, match_image
from dbnet_mm.evaluation.result_files import ResultReader, as_written, format_lines
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.utils.errors import InputError

CASES = sorted((ROOT / "tests/cases").glob("case_*"))
RELEASED = ROOT / "tests/evaluation/released"
A, B = [1, 1, 10, 10], [21, 21, 30, 30]  # as in result files


def assert_official(ours, case):
    official = json.loads((case / "expected.json").read_text())
    for key, value in official["localization"].items():
        np.testing.assert_allclose(ours["localization"][key], value, atol=1e-9, rtol=0)
    for level, name in np.ndindex(3, 2):
        a, b = (d["detection"][f"level_{level}"][("mAP", "gAP")[name]] for d in (ours, official))
        np.testing.assert_allclose(a, b, atol=1e-9, rtol=0)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_equals_the_official_evaluator(case, tmp_path, monkeypatch):
    assert run("evaluate", case, "--data", case, "--json", "m.json", "--plots", "plots") == 0
    assert_official(json.loads((tmp_path / "m.json").read_text()), case)
    assert len(list(tmp_path.glob("plots/*.png"))) == 2
    monkeypatch.setattr(ranking, "_CHUNK_BOXES", 300)
    assert_official(evaluate(case, case).as_json(), case)


@pytest.mark.parametrize("source", [None, RELEASED / "scenes"])
def test_results_of_the_first_release_give_the_same_figures(source):
    figures = evaluate(RELEASED / "results", source).as_json()
    assert json.loads(json.dumps(figures)) == json.loads((RELEASED / "expected.json").read_text())


def test_result_files_as_people_save_them(tmp_path):
    case = shutil.copytree(CASES[2], tmp_path / "case")
    for file in case.glob("level_*.txt"):
        text = file.read_text().replace("\t", "    ").replace("\n", " \r\n\r\n").replace(", ", ",")
        file.write_bytes(b"\xef\xbb\xbf" + text.rstrip().encode())
    assert_official(evaluate(case, case).as_json(), case)


def score(folder, truths, results):
    """Level 0. ``truths`` maps an image to (phrase id, box) pairs."""
    flat = [(image, *truth) for image in truths for truth in truths[image]]
    regions = {
        n: {"x": x1 - 1, "y": y1 - 1, "width": x2 - x1 + 1, "height": y2 - y1 + 1, "phrase_id": p}
        for n, (_, p, (y1, x1, y2, x2)) in enumerate(flat)
    }
    by_image = {image: [n for n, row in enumerate(flat) if row[0] == image] for image in truths}
    texts = {p: f"phrase {p}" for _, p, _ in flat}
    write(
        folder / "test_region_description.json",
        {"im2rid": by_image, "rid2r": regions, "tid2p": texts},
    )
    write(folder / "level_0.txt", results)
    scores = evaluate(folder, folder)
    figures = scores.detection["level_0"]
    return scores.localization["recall"][4][0], figures["mAP"][1], figures["gAP"][1], scores.notes


@pytest.mark.parametrize(
    ("truths", "results", "expected"),
    [
        ({1: [(1, A)]}, "1:\n\t1: [1, 1, 5, 10, 0.9]", (1, 0, 0)),
        ({1: [(1, A), (1, B), (1, B)]}, f"1:\n\t1: {A + [0.9]}", (1, 1 / 3, 1 / 3)),
        (
            {1: [(1, A), (1, B), (1, B)]},
            f"1:\n\t1: {A + [0.9]} [30, 30, 50, 50, 0.1]",
            (1, 0.5, 0.5),
        ),
        ({1: [(2, A), (10, A)]}, f"1:\n\t2: {A + [0.5]}\n\t10: {B + [0.5]}", (0.5, 0.5, 0.25)),
    ],
)
def test_smallest_cases_confirmed_on_the_official_evaluator(tmp_path, truths, results, expected):
    assert score(tmp_path, truths, results)[:3] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("results", "expected", "note"),
    [
        (f"1:\n\t1: {A + [0.9]}", 0.5, "missing images"),
        (f"1:\n\t1: {A + [0.9]}\n2:", 0.5, "missing queries"),
        (f"1:\n\t1: {A + [0.9]}\n2:\n\t1:\n1:\n\t1: {A + [0.9]}", 0.5, "repeated lines"),
        (f"1:\n\t1: {A + [0.9]}\n2:\n\t1: {B + [0.1]} {A + [0.8]}", 1, "out of score order"),
        (f"1:\n\t1: {A + [0.9]}\n2:\n\t1: {A + [0.9]}\n\t7: {A + [0.1]}", 1, "left out of mAP"),
        (f"1:\n\t1: {A + [0.9]}\n3:\n\t1: {A + [0.9]}", 0.5, "outside the split"),
    ],
)
def test_faults_of_the_official_evaluator_are_not_copied(tmp_path, results, expected, note):
    *figures, notes = score(tmp_path, {1: [(1, A)], 2: [(1, A)]}, results)
    assert figures == pytest.approx([expected] * 3)
    assert [count for case, count in notes.items() if note in case] == [1]


@pytest.mark.parametrize(
    "line",
    ["\t1: [1, 2, 3, 0.5]", "\t1: [1, 2, 3, 4, nan]", "\t1: [1, 2, 3, 4, 0.5", "\tdog: [1]", "x"],
)
def test_broken_result_lines_are_named(tmp_path, line):
    with pytest.raises(InputError, match=r"level_0.txt, line 3: expected"):
        score(tmp_path, {1: [(1, A)]}, f"1:\n\n{line}")


def test_an_empty_result_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="level_0.txt is empty"):
        score(tmp_path, {1: [(1, A)]}, "")


@pytest.mark.parametrize("seed", range(5))
def test_result_files_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths, ids = rng.integers(0, 6, 8), rng.choice(10**12, 8)
    scores = np.concatenate([np.sort(rng.random(n, "f4"))[::-1] for n in lengths])
    boxes = random_boxes(rng, len(scores)) * np.float32(0.37) - 3
    written = as_written(Detections(offsets_of(lengths), boxes, scores))
    path = write(tmp_path / "r.txt", "5:\n" + "".join(format_lines(ids, written)))
    read_ids, read = ResultReader(path).read(5)
    for ours, theirs in zip((ids, *written), (read_ids, *read), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def literal_ap(rows, positives):
    rows = sorted(rows, key=lambda row: -row[0])
    precision = np.cumsum([true for _, true in rows]) / np.arange(1, len(rows) + 1)
    return sum(precision[i:].max() for i, (_, true) in enumerate(rows) if true) / positives


def literal_entry(boxes, truths):
    alive = list(range(len(truths)))

    def best(box):
        return max(alive, key=lambda t: plain_iou(box, truths[t]))

    for picked in map(best, boxes if truths else []):
        alive = [t for t in alive if t == picked or plain_iou(truths[t], truths[picked]) <= 0.9]
    claimed, flags = set(), []
    for box in boxes:
        true = bool(truths) and plain_iou(box, truths[best(box)]) > 0.5 and best(box) not in claimed
        claimed |= {best(box)} if true else set()
        flags.append(true)
    return flags, len(alive)


@pytest.mark.parametrize("seed", range(10))
def test_ap_equals_a_literal_reading(seed, monkeypatch):
    monkeypatch.setattr(ranking, "_CHUNK_BOXES", 40)
    rng, ids = np.random.default_rng(seed), np.array([2, 10, 33])
    pool = np.concatenate(
        [base := random_boxes(rng, 4, side=40) + [0, 0, 30, 30], base + [0, 0, 2, 0]]
    )
    matches, entries = [], []
    for order in range(8):
        truths, owners = pool[rng.integers(8, size=6)], rng.choice(ids, 6)
        lengths = rng.integers(0, 7, 3)
        boxes = [pool[rng.integers(8, size=n)] for n in lengths]
        scores = [np.sort(rng.integers(-2, 3, n) / 2)[::-1].astype("f4") for n in lengths]
        queries = ImageQueries(order, order, ids, np.ones(3, "u1"), truths, owners, owners < 0)
        detections = Detections(offsets_of(lengths), np.concatenate(boxes), np.concatenate(scores))
        matches.append(match_image(queries, detections))
        for id, b, s in zip(ids, boxes, scores, strict=True):
            flags, positives = literal_entry(b.tolist(), truths[owners == id].tolist())
            entries.append((str(id), order, list(zip(s, flags, strict=True)), positives))

    def ap_of(chosen):
        return literal_ap([row for e in sorted(chosen) for row in e[2]], sum(e[3] for e in chosen))

    ours = Scores()
    ours.add_level(matches[::-1], 0)
    per_phrase = [ap_of([e for e in entries if e[0] == str(id)]) for id in ids]
    assert ours.detection["level_0"]["mAP"][1] == pytest.approx(np.mean(per_phrase), abs=1e-12)
    assert ours.detection["level_0"]["gAP"][1] == pytest.approx(ap_of(entries), abs=1e-12)


def test_the_worked_example_of_matching():
    truths, ids = np.array([[0, 0, 100, 10], [20, 0, 150, 10]], "f4"), np.array([1, 1])
    queries = ImageQueries(0, 0, ids[:1], np.ones(1, "u1"), truths, ids, ids < 0)
    spans = (0, 80), (0, 120), (100, 150), (70, 150)
    boxes = np.array([[x1, 0, x2, 10] for x1, x2 in spans], "f4")
    scores = np.array([0.9, 0.8, 0.7, 0.6], "f4")
    matches = match_image(queries, Detections(np.array([0, 4]), boxes, scores))
    assert matches.hits[matches.hit_flags[:, 1]].tolist() == [0, 3]


def test_a_box_in_a_crowd_is_neither_true_nor_false():
    truths, one = np.array([[0, 0, 10, 10], [20, 20, 90, 90]], "f4"), np.ones(1, "u1")
    queries = ImageQueries(
        0, 0, np.array([1]), one, truths, np.array([1, 1]), np.array([False, True])
    )
    boxes = np.array([[30, 30, 40, 40], [95, 95, 99, 99], [0, 0, 10, 10]], "f4")
    detections = Detections(np.array([0, 3]), boxes, np.array([0.9, 0.8, 0.7], "f4"))
    scores = Scores()
    scores.add_level([match_image(queries, detections)], 0)
    assert scores.detection["level_0"]["gAP"] == [0.5] * 3
