import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_detections, noise, plain_iou, run, tiny_model_config, write_tiles
from scipy.special import expit

from dbnet_mm import PhraseIndex, PhraseInferencer
from dbnet_mm.inference import teaching
from dbnet_mm.models.building import build
from dbnet_mm.storage.model_folder import ModelCard, save_model
from dbnet_mm.storage.published import pretrained_names
from dbnet_mm.utils.errors import InputError

RED = [6, 6, 22, 22]  # in photo 0 of write_tiles


def best(finder, photo, texts=None):
    return finder(photo, texts, top_k=1)[0]["detections"]


def test_examples_find_their_like_and_save_as_a_model(grid_towers, monkeypatch, capsys):
    shown = write_tiles(Path("shown"), {"train": 4})
    photo = write_tiles(Path("other"), {"train": 7}) / "train/images/6.png"
    towers = pretrained_names(json.loads(grid_towers.read_text())["model"])
    monkeypatch.setattr(teaching, "PINNED_REVISIONS", towers)
    flags = "--model", grid_towers, "--fp32", "--top-k", 1, "--json", "found.jsonl"
    assert run("detect", photo, "--examples", shown, "--save", "saved", *flags) == 0
    found = json.loads(Path("found.jsonl").read_text())["detections"]
    assert [d["phrase"] for d in found] == ["red box", "blue tile"]
    for detection, box in zip(found, ([22, 54, 38, 70], [54, 54, 70, 70]), strict=True):
        assert plain_iou(detection["box"], box) > 0.5

    saved, plain = (PhraseInferencer(name, precision="fp32") for name in ("saved", grid_towers))
    assert {path.name for path in Path("saved").iterdir()} == {"model.json", "model.safetensors"}
    assert_same_detections(best(saved, photo), found)
    assert_same_detections(best(saved, photo, "zq"), best(plain, photo, "zq"))

    folder = shutil.copytree(photo.parent, Path("photos"), ignore=lambda *_: ["0.png"])
    PhraseIndex("index", plain).update(folder)  # the regions are the same, so its index serves
    hits = PhraseIndex("index", saved).search("red boxes", top_k=9)
    [box] = [hit["box"] for hit in hits if hit["image"].endswith("6.png")]
    assert box == pytest.approx(found[0]["box"], abs=0.1)  # these examples have next to no margin

    capsys.readouterr()
    assert run("test", "--data", shown, "--model", "saved") == 1
    assert "was trained on all 4 photos" in capsys.readouterr().err
    assert run("detect", "--examples", shown, "--save", "saved") == 1
    assert "exists already" in capsys.readouterr().err


def test_lessons_add_up_and_a_failed_one_changes_nothing(grid_towers):
    photos = sorted(write_tiles(Path("data"), {"train": 2}).glob("train/images/*"))
    boxes = [[RED], [[22, 6, 38, 22]]]
    together, apart = (PhraseInferencer(grid_towers, precision="fp32") for _ in range(2))
    together.teach("tile", photos, boxes)
    apart.teach("tile", photos[0], boxes[0])
    for wrong, message in (([[RED], [[200, 0, 210, 9]]], "is outside"), ([[], []], "no example")):
        with pytest.raises(InputError, match=message):
            apart.teach("other", photos, wrong)
    apart.teach("A tile", photos[1], boxes[1])
    assert apart.classes == ["tile"]
    torch.testing.assert_close(apart.encode_phrases("tile"), together.encode_phrases("tile"))

    together.save("first")  # local towers are copied in
    assert Path("first/region_pathway").is_dir()
    more = PhraseInferencer("first", precision="fp32")
    more.teach("speck", noise(20, 20))
    assert more.classes == ["tile", "speck"]
    torch.testing.assert_close(more.encode_phrases("tile"), together.encode_phrases("tile"))


def test_boxes_get_the_examples_margin_wherever_the_model_goes(grid_towers):
    photos = sorted(write_tiles(Path("data"), {"train": 7}).glob("train/images/*"))
    finder, plain = (PhraseInferencer(grid_towers, precision="fp32") for _ in range(2))
    for _ in range(3):  # a later lesson is not measured against the margin of an earlier one
        finder.teach("red box", photos[1], [[22, 6, 42, 26]])  # 2 pixels around a box of 16
    # The common margin is 3 / 6 of an eighth, and the class's (3 + 10 x 3 / 6) / 13 of it.
    room = 2 * 8 / 13
    finder.save("saved")
    for model in (finder, PhraseInferencer("saved", precision="fp32")):
        [found] = best(model, photos[1])
        assert found["box"] == pytest.approx([24 - room, 8 - room, 40 + room, 24 + room], abs=0.1)
    [given] = finder(photos[1], boxes=[[22, 6, 38, 22]], top_k=1)[0]["detections"]
    assert given["box"] == [22, 6, 38, 22]
    plain.teach("speck", noise(20, 20))
    assert plain.model.taught.margins is None


def test_a_name_that_works_outweighs_one_example_and_a_code_counts_for_nothing():
    counts = torch.tensor([1.0, 1, 2**10])
    words = teaching.name_shares(torch.tensor([6.0, -3, 3]), counts)  # their mean is 2
    assert words.tolist() == pytest.approx([0.6, 0.3, 0.6 / 2**7])
    assert not teaching.name_shares(torch.tensor([-1.0, -3, -5]), counts).any()


def test_a_convolutional_model_takes_examples_too(monkeypatch):
    monkeypatch.setattr(teaching, "_NAME_SHARE", 0)  # an untrained model's names are noise
    torch.manual_seed(0)
    save_model("model", build(tiny_model_config()), ModelCard(tiny_model_config()))
    finder, box = PhraseInferencer("model"), [8.0, 8, 40, 30]
    finder.teach("spot", noise(), [box])
    finder.save("taught")
    # The example itself has a likeness of 1, where 0.33 is at the threshold of 0.5.
    [found] = PhraseInferencer("taught")(noise(), boxes=[box])[0]["detections"]
    assert found["score"] == pytest.approx(expit(11 * 0.67), abs=1e-4)


@pytest.mark.parametrize("taught_in, used_in", [("auto", "fp32"), ("fp32", "auto")])
def test_a_saved_class_is_known_in_any_number_format(taught_in, used_in, grid_towers, monkeypatch):
    monkeypatch.setattr("dbnet_mm.models.runtime.precision.gains_from_bfloat16", lambda _: False)
    finder = PhraseInferencer(grid_towers, precision=taught_in)
    finder.teach("type b", write_tiles(Path("shown"), {"train": 1}) / "train/images/0.png", [RED])
    finder.save("saved")
    model = PhraseInferencer("saved", precision=used_in).model
    keys = model.taught.encode_names(model.text_encoder)
    torch.testing.assert_close(keys, model.taught.keys, atol=1e-3, rtol=0)
