"""The baselines through the usual commands."""

import json
from pathlib import Path

import pytest
from helpers import run
from short_runs import assert_same_weights, measure, train

from dbnet_mm.storage.model_folder import open_model

BASELINE = """
model = dict(
    region_pathway=dict(type={pathway!r}),
    text_encoder=dict(_delete_=True, type='WordVocabulary', size=40, min_count=1),
    head=dict(_delete_=True, type={head!r}, channels=8),
    train_cfg=dict(sampler=dict(num_outside=0)),
)
custom_hooks = [dict(type='VocabularyHook')]
default_hooks = dict(checkpoint=dict(interval=2))
"""
DENSECAP = BASELINE.format(pathway="ConvRegionPathway", head="DenseCapHead")
SCRC = BASELINE.format(pathway="SceneRegionPathway", head="SCRCHead")


@pytest.mark.parametrize("text", [DENSECAP, SCRC], ids=["densecap", "scrc"])
def test_a_baseline_trains_resumes_tests_and_detects(text, scenes, two_shapes, capsys):
    assert train(scenes, text=text) == 0
    assert train(scenes, "--resume", "run/iter_2.pth", text=text, folder="resumed") == 0
    assert_same_weights("run", "resumed")
    assert measure("run", scenes)["detection"]["level_2"]["num_absent_queries"] > 0

    two_shapes.save("photo.png")
    flags = "photo.png", "--model", "run", "--threshold", "0", "--top-k", "2"
    assert run("detect", *flags, "--text", "a red square", "--json", "found.jsonl") == 0
    found = json.loads(Path("found.jsonl").read_text())["detections"]
    assert [box["phrase"] for box in found] == ["a red square"] * 2
    # An untrained model gives each of its 42 ids about the same odds.
    assert found[0]["score"] == pytest.approx(1 / 42, rel=0.5)
    assert run("detect", *flags, "--text", "a red zebra") == 1
    assert "vocabulary lacks 'zebra'" in capsys.readouterr().err


def test_training_on_from_a_model_keeps_its_words(scenes):
    assert train(scenes, text=DENSECAP, model__text_encoder__size=3) == 0
    settings = {"model__text_encoder__size": 3, "model__text_encoder__min_count": 10**6}
    assert train(scenes, text=DENSECAP, folder="more", load_from="run/model", **settings) == 0
    first, second = (open_model(name).build().text_encoder for name in ("run", "more"))
    assert first.word_count == 3 and first.codes.tolist() == second.codes.tolist()


def test_index_and_export_refuse_a_baseline(scenes, capsys):
    assert train(scenes, text=DENSECAP) == 0
    for command in (["index", scenes, "--index", "out"], ["export", "--out", "out"]):
        assert run(*command, "--model", "run") == 1
        assert "DenseCapHead must run on every pair" in capsys.readouterr().err
        assert not Path("out").exists()
