"""Which model a run keeps, and with what threshold, when there is little data."""

import json
import random
from pathlib import Path

import pytest
from helpers import options, plain_iou, reference_file, run, write
from scipy.io import savemat
from short_runs import assert_same_weights, card, logged, train, write_odvg

from dbnet_mm import PhraseInferencer
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.engine import judging, provenance
from dbnet_mm.storage.model_folder import open_model

FINE_TUNE = {"load_from": "start", "default_hooks__model_folder__keep_best": True}


@pytest.fixture
def cups():
    """Twelve photos of one class, so one validates. Each has its cup as its only proposal."""
    data = write_odvg(Path("cups.jsonl"), [[["cup", [4, 4, 30, 30]]]] * 12)
    for image_id in open_table(data).image_ids:
        savemat(f"{image_id}.mat", {"bbs": [[5, 5, 26, 26]]})
    other = write_odvg(Path("other.jsonl"), [[["mug", [4, 4, 30, 30]]]], width=99)
    assert train(other, folder="start", train_cfg__max_iters=1) == 0
    write(Path("start/model/model.json"), card("start") | {"threshold": 0.177})
    return data, "--proposals", "."


def history():
    return json.loads(Path("run/validation.json").read_text())


def test_a_tie_keeps_the_training_with_a_threshold_from_the_training_photos(cups, capsys):
    assert train(*cups, **FINE_TUNE) == 0
    assert history()["figures"]["0"] == history()["figures"]["4"] and history()["kept"] == "4"
    calibration = card()["calibration"]
    assert calibration["goal"] == "best F1 on the training photos"
    assert (calibration["true_boxes"], calibration["false_boxes"]) == (10, 0)
    printed = capsys.readouterr().out
    assert "too little data to judge the model. Held out for validation: photos 1" in printed
    assert run("calibrate", "--model", "run", "--data", *cups) == 1
    assert "at least 10 annotated boxes" in capsys.readouterr().err


def test_a_model_that_got_worse_gives_way_to_the_start_and_its_threshold(cups, monkeypatch):
    falling = iter([0.9, 0.9, 0.1, 1.0])  # on training photos, and on the one held out
    monkeypatch.setattr(judging, "_figures", lambda scores: {"mAP": next(falling)})
    assert train(*cups, **FINE_TUNE) == 0
    assert history()["kept"] == "0"
    assert_same_weights("run", "start")
    assert card()["threshold"] == 0.177
    assert card()["trained_photos"] == card("start")["trained_photos"]


def test_few_photos_are_judged_early_without_changing_the_training(cups):
    settings = {"train_cfg__max_iters": 27, "model__head__dropout": 0.3, "load_from": "start"}
    assert train(*cups, **settings | FINE_TUNE) == 0
    assert list(history()["figures"]) == ["0", "25", "27"] and history()["kept"] == "25"
    assert train(*cups, folder="last", **settings) == 0
    assert card("last")["calibration"]["true_boxes"] == 10
    assert logged("loss") == logged("loss", "last")


def test_training_from_scratch_takes_no_threshold_from_one_box(cups, capsys):
    assert train(*cups) == 0
    assert card()["threshold"] is None and "too little data" in capsys.readouterr().out


def test_a_kept_published_model_keeps_its_threshold(cups, tiny_owlvit, monkeypatch):
    published = open_model(tiny_owlvit)
    published.card.threshold = 0.123
    monkeypatch.setattr(provenance, "open_model", lambda name: published)
    monkeypatch.setattr(judging.Judge, "advantage", lambda *_: -1)
    towers = {
        f"model__{part}__pretrained": tiny_owlvit for part in ("region_pathway", "text_encoder")
    }
    settings = options(**towers, model__preprocessing__short_side=96, train_cfg__max_iters=1)
    assert (
        run("train", "dbnet_owlvit_b32_frozen", "--data", cups[0], "--work-dir", "run", *settings)
        == 0
    )
    assert card()["threshold"] == 0.123


def dog_photos():
    """Each photo of the reference data with its dogs' boxes, in a seeded order."""
    folder = reference_file("data/flickr_fullsize")
    photos = []
    for entry in json.loads((folder / "region_descriptions.json").read_text()):
        dogs = [r for r in entry["regions"] if r["phrase"].lower().endswith(("dog", "dogs"))]
        boxes = {(r["x"], r["y"], r["x"] + r["width"], r["y"] + r["height"]) for r in dogs}
        photos.append((folder / f"images/{entry['id']}.jpg", sorted(boxes)))
    random.Random(1).shuffle(photos)
    return photos


@pytest.mark.pretrained
def test_twelve_dog_photos_leave_the_user_no_worse_off():
    dogs, others = ([p for p in dog_photos() if bool(p[1]) == wanted] for wanted in (True, False))
    lines = [
        json.dumps(
            {"filename": path.name, "grounding": {"regions": [{"phrase": "dog", "bbox": b}]}}
        )
        for path, b in dogs[:12]
    ]
    flags = "--data", write(Path("dogs.jsonl"), "\n".join(lines)), "--images", dogs[0][0].parent
    flags += "--work-dir", "run", *options(train_cfg__max_iters=50)
    assert run("train", "dbnet_owlvit_b32_frozen", *flags) == 0

    def mistakes(model):
        """Photos where a dog is missed, and boxes where there is no dog."""
        finder, count = PhraseInferencer(model), 0
        for path, truths in dogs[12:20] + others[:4]:
            boxes = [found["box"] for found in finder(path, "dog")[0]["detections"]]
            is_true = [any(plain_iou(box, truth) > 0.5 for truth in truths) for box in boxes]
            count += is_true.count(False) + (bool(truths) and not any(is_true))
        return count

    assert card()["threshold"] is not None
    assert mistakes("run") <= mistakes("google/owlvit-base-patch32")

    def photos_with_a_person(model):
        results = PhraseInferencer(model)([path for path, _ in others[:8]], "a person")
        return sum(bool(result["detections"]) for result in results)

    assert photos_with_a_person("run") >= photos_with_a_person("google/owlvit-base-patch32") - 1 > 0
