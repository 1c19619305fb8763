"""`train --data` and `test --data`, on the default model in small."""

import json
from pathlib import Path

import pytest
import torch
from helpers import options, run, write, write_tiles
from safetensors.torch import load_file
from scipy.special import logit

from dbnet_mm import PhraseIndex, PhraseInferencer
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.apis.fine_tuning import fine_tuning_config
from dbnet_mm.apis.training import _frequent_phrases
from dbnet_mm.models import OwlViTRegionPathway
from dbnet_mm.storage import published
from dbnet_mm.text.wordings import exported_tokenizer

SHORT = {
    "model__adapter__reads": "[(57,1.0)]",
    "model__adapter__refiner__pretrained": None,
    "model__adapter__refiner__stages": 1,
    "model__adapter__refiner__photo_side": 96,
    "model__adapter__refiner__crop_side": 32,
    "model__adapter__refiner__regions": 6,
    "model__adapter__refiner__training_crops": 3,
    "model__precision": "fp32",
    "train_cfg__max_iters": 120,
    "default_hooks__checkpoint__interval": 60,
}


@pytest.fixture(autouse=True)
def small_default(grid_towers, monkeypatch):
    monkeypatch.setattr(published, "DEFAULT_CARD", grid_towers)
    monkeypatch.setitem(published.SHIPPED_CARDS, published.DEFAULT_MODEL, grid_towers)


def test_a_model_learns_remembers_and_starts_at_once_the_second_time(capsys, monkeypatch):
    data = write_tiles(Path("tiles"), {"train": 12, "valid": 10, "test": 4})
    with (data / "valid/labels/12.txt").open("a") as labels:
        labels.write("\n2 0.5 0.5 0.9 0.9")
    assert run("train", "--data", data, *options(**SHORT)) == 0
    printed = capsys.readouterr().out
    assert "Classes without a training box, and so not learned: 'ghost'" in printed
    assert " on 4 photos" in printed.partition("Final figures")[2]

    model = Path("work_dirs/finetune/model")
    assert json.loads((model / "model.json").read_text())["classes"] == ["red box", "blue tile"]
    assert {name.partition(".")[0] for name in load_file(model / "model.safetensors")} == {
        *("adapter", "head", "taught")
    }
    with monkeypatch.context() as patch:
        patch.delattr(OwlViTRegionPathway, "encode_patches")
        figures = {}
        for name, flags in (("before", ()), ("after", ("--model", model))):
            flags = *flags, "--json", f"{name}.json", *options(model__precision="fp32")
            assert run("test", "--data", data, *flags) == 0
            figures[name] = json.loads(Path(f"{name}.json").read_text())["coco"]["AP50"]
        assert figures["before"] < 0.3 and figures["after"] > 0.9

        # The stored classes are rescaled, and the threshold is for their new scores.
        flags = "--model", model, "--split", "val", "--json", "val.json"
        assert run("test", "--data", data, *flags, *options(model__precision="fp32")) == 0
        classes = json.loads(Path("val.json").read_text())["coco"]["per_class"]
        counts = json.loads((model / "model.json").read_text())["calibration"]
        passing = sum(classes[name]["boxes"] for name in ("red box", "blue tile"))
        assert passing == counts["true_boxes"] + counts["false_boxes"]
        trained = torch.load(model.parent / "iter_120.pth")["state_dict"]["taught.biases"]
        assert (load_file(model / "model.safetensors")["taught.biases"] != trained).all()

        again = "work_dirs/finetune/dbnet_finetune.py", "--work-dir", "again"  # as it was dumped
        assert run("train", *again, "--resume", "work_dirs/finetune/iter_60.pth") == 0
        ends = [torch.load(f"{f}/iter_120.pth")["state_dict"] for f in ("again", model.parent)]
        torch.testing.assert_close(*ends, atol=0, rtol=0)

    photo = data / "test/images/22.png"
    tuned, start = PhraseInferencer(model, precision="fp32"), PhraseInferencer(precision="fp32")
    found = tuned(photo, top_k=1)[0]["detections"]
    assert [d["phrase"] for d in found] == ["red box", "blue tile"]
    for wording in ("A red box.", "red boxes"):
        [same] = tuned(photo, wording, top_k=1)[0]["detections"]
        assert same["score"] == pytest.approx(found[0]["score"], abs=1e-4)
    assert abs(tuned.threshold - start.threshold) > 0.01
    untaught = [  # how far each region is above the threshold
        f.score(f.encode_regions(photo), f.encode_phrases("zq")) - logit(f.threshold)
        for f in (tuned, start)
    ]
    torch.testing.assert_close(*(logits.sort().values for logits in untaught), atol=1e-4, rtol=0)

    index = PhraseIndex("index", tuned, regions=4)  # of 36: the taught objects must come first
    index.update(photo.parent)
    hits = {Path(hit["image"]).name: hit["box"] for hit in index.search("red box", top_k=4)}
    assert hits["22.png"] == pytest.approx(found[0]["box"], abs=0.1)


def test_descriptions_train_too_and_figures_without_test_photos_say_so(scenes, capsys, monkeypatch):
    assert fine_tuning_config(DataOptions(str(scenes))).model.frozen == ["head"]  # they are few
    monkeypatch.setattr("dbnet_mm.apis.fine_tuning.MOST_LEVELLED", 1)
    splits = json.loads((scenes / "splits.json").read_text())
    split_file = write(Path("splits.json"), {"train": splits["train"], "val": splits["val"]})
    settings = options(model__adapter__reads="[(57,1.0)]", train_cfg__max_iters=2)
    assert run("train", "--data", scenes, "--split-file", split_file, *settings) == 0
    printed = capsys.readouterr().out
    assert "ends after 8 of the 24 training photos" in printed
    assert "There are no test photos" in printed
    assert PhraseInferencer("work_dirs/finetune").classes == []


def test_the_long_config_learns_from_mirror_images(capsys):
    data = write_tiles(Path("tiles"), {"train": 4, "valid": 1, "test": 1})
    settings = options(**SHORT | {"train_cfg__max_iters": 3})
    assert run("train", "dbnet_finetune_long", "--data", data, *settings) == 0
    printed = capsys.readouterr().out
    assert "Encoding 12 photos once" in printed and "The training photos stand in" in printed
    assert PhraseInferencer("work_dirs/dbnet_finetune_long").classes == ["red box", "blue tile"]


def test_which_descriptions_become_classes():
    assert _frequent_phrases(["a cat", "a dog", "the dog"], [3, 2, 2]) == ["a dog", "a cat"]
    many = [f"thing {number}" for number in range(60)]
    assert _frequent_phrases(many, [4] * 59 + [5]) == ["thing 59"]
    assert _frequent_phrases(many, [1] * 60) == ["thing 0"]


def test_options_are_those_of_the_config_that_is_chosen(monkeypatch, scenes):
    monkeypatch.setattr("dbnet_mm.apis.fine_tuning.MOST_LEVELLED", 1)
    cfg = fine_tuning_config(DataOptions(str(scenes)), {"optim_wrapper.optimizer.weights.lr": 0.5})
    assert cfg.optim_wrapper.optimizer.weights.lr == 0.5


def test_a_large_set_gets_a_longer_run(monkeypatch, scenes):
    monkeypatch.setattr("dbnet_mm.apis.fine_tuning._LEAST_EPOCHS", 1000)
    cfg = fine_tuning_config(DataOptions(str(scenes)))
    assert (cfg.train_cfg.max_iters, cfg.train_cfg.val_interval) == (6000, 1200)
    given = fine_tuning_config(DataOptions(str(scenes)), {"train_cfg.max_iters": 7})
    assert given.train_cfg.max_iters == 7

    monkeypatch.setattr("dbnet_mm.apis.fine_tuning.MOST_LEVELLED", 1)
    parts = fine_tuning_config(DataOptions(str(scenes))).optim_wrapper.optimizer
    assert (parts.weights.lr, parts.rest.lr) == pytest.approx((1e-4 * 400 / 6000, 1e-2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "--data"),
        (["test"], "--data"),
        (["test", "my_model", "--data", "x"], "put --model before it"),
        (["test", "dbnet_demo", "--model", "b", "a"], "once"),
    ],
)
def test_what_is_missing_is_named(arguments, message, capsys):
    assert run(*arguments) == 1
    assert message in capsys.readouterr().err


def test_the_model_exports_with_its_classes():
    runtime = pytest.importorskip("onnxruntime")
    data = write_tiles(Path("tiles"), {"train": 4, "valid": 1})
    assert run("train", "--data", data, *options(**SHORT | {"train_cfg__max_iters": 20})) == 0
    assert run("export", "--model", "work_dirs/finetune", "--out", "out") == 0  # it checks itself
    assert json.loads(Path("out/export.json").read_text())["classes"] == ["red box", "blue tile"]
    tokens = exported_tokenizer("out")(["red boxes", "zq"])
    weights, _ = runtime.InferenceSession("out/phrases.onnx").run(None, {"tokens": tokens})
    assert weights[:, -64:].any(1).tolist() == [True, False]
