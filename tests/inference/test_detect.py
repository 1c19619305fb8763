"""The ``detect`` command's files. The model is untrained."""

import json
from pathlib import Path

import pytest
from helpers import noise, plain_iou, rows_of, run, save_image, write
from PIL import Image

from dbnet_mm.data.readers.export import WRITERS
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.inference import report
from dbnet_mm.utils.images import Photo


@pytest.fixture
def detect(untrained, monkeypatch):
    monkeypatch.setattr("dbnet_mm.cli.flags.inferencer", lambda _: untrained)
    return lambda *arguments: run("detect", "--text", "a", "--top-k", 1, *arguments)


def test_a_mistake_keeps_the_earlier_results(detect):
    save_image(Path("trip/1.jpg"))
    assert detect("trip", "--json", "found.jsonl") == 0 == detect("trip", "--json", "found.jsonl")
    earlier = Path("found.jsonl").read_text()
    for images in (["tirp"], ["trip", "tirp"], ["gone.jpg"], [write(Path("bad.jpg"), "")]):
        assert detect(*images, "--json", "found.jsonl") == 1
        assert Path("found.jsonl").read_text() == earlier
    assert json.loads(earlier)["image"] == "trip/1.jpg"


def test_photos_of_one_name_keep_their_own_drawings(detect, capsys):
    for year, width in ((2023, 64), (2024, 48)):
        save_image(Path(f"{year}/IMG_1.jpg"), width)
    for folders in (["2023"], ["2024"], ["2024", "2023"]):
        assert detect(*folders, "--out-dir", "out") == 0
    sizes = {path.name: Image.open(path).size for path in Path("out").iterdir()}
    assert sizes == {"IMG_1_detections.jpg": (640, 480), "IMG_1_detections_2.jpg": (640, 640)}
    assert "2024/IMG_1.jpg: 1 found, drawn in out/IMG_1_detections_2.jpg" in capsys.readouterr().out


def test_drawings_inside_the_photo_folder_are_not_detected_again(detect, capsys):
    save_image(Path("in/1.jpg")), save_image(Path("in/out/old_detections.jpg"))
    assert detect("in", "--out-dir", "in/out") == 0 == detect("in", "--out-dir", "in/out")
    assert len(list(Path("in").rglob("*.jpg"))) == 3
    assert "Skipped earlier drawings (2)." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--text", "cat . laptop . zebra ."], "Repeat --text"),
        (["--nms-iou", 50], "from 0 to 1"),
        (["--tiles", 9], "from 1 to 8"),
        (["--exclude", "*.jpg"], "no images to work on. Skipped excluded files (1)"),
        (["--json", "x.jpg"], "is an input"),
    ],
)
def test_mistakes(detect, capsys, flags, message):
    assert detect(save_image(Path("x.jpg")), *flags) == 1 and message in capsys.readouterr().err


def test_a_phrase_that_the_font_lacks_is_drawn_as_its_number(monkeypatch):
    monkeypatch.setattr(report, "draw_marks", lambda _, marks, side: marks)
    phrases = ["кошка", "café", "猫"]
    found = [{"phrase": phrase, "box": [1, 2, 3, 4], "score": 0.5} for phrase in phrases[::-1]]
    numbers, photo = report.numbered(phrases), Photo.of(noise())
    marks = report.draw_detections(photo, found, numbers)
    assert [(m.label, m.colour) for m in marks] == [
        ("#3 0.50", 2),
        ("café 0.50", 1),
        ("кошка 0.50", 0),
    ]
    assert report.describe_detections(found, numbers)[0] == "0.500  [1, 2, 3, 4]  猫 (#3)"


@pytest.mark.parametrize("format", WRITERS)
def test_labels_read_back_with_one_class_an_object(detect, format):
    save_image(Path("in/1.jpg"))
    flags = (
        "--text",
        "b",
        "--nms-iou",
        0,
        "--json",
        "r.jsonl",
        "--labels",
        "out",
        "--format",
        format,
    )
    assert detect("in", *flags) == 0 and detect("in", *flags) == 1
    found = json.loads(Path("r.jsonl").read_text())["detections"]
    expected = [("1.jpg", d["phrase"], [round(v) for v in d["box"]]) for d in found]
    assert sorted(rows_of(open_table("out"))) == expected
    assert len(found) == 1 or plain_iou(*(d["box"] for d in found)) == 0
