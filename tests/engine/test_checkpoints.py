import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, run, write
from safetensors.torch import load_file
from short_runs import NO_VALIDATION, assert_same_weights, card, logged, outputs, train, weights

HALFWAY = NO_VALIDATION | {"default_hooks__checkpoint__interval": 2}


def test_a_released_checkpoint_resumes_to_the_released_result(scenes):
    """Its config has phases, two optimizers, warm-up and a cosine, in the released form."""
    released = ROOT / "tests/storage/released"
    flags = "--data", scenes, "--work-dir", "run", "--resume", released / "iter_6.pth"
    assert run("train", released / "conv_config.py", *flags) == 0
    expected = load_file(released / "conv/model.safetensors")
    torch.testing.assert_close(weights(), expected, atol=1e-5, rtol=0)
    assert logged("visual_lr")[7] == pytest.approx(0.01 / 2)  # half way down the cosine
    assert logged("visual_lr")[12] == pytest.approx(0.01 * 0.1 * 0.017037087)


@pytest.mark.parametrize("has_part_names", [True, False])  # format 1 has none
def test_the_dumped_config_resumes_although_its_optimizers_are_sorted(scenes, has_part_names):
    text = """
optim_wrapper = dict(clip_grad=None, optimizer=dict(
    weights=dict(prefix='head.bias_map.weight', type='Adam', lr=0.01),
    offset=dict(prefix='head.bias_map.bias', type='Adam', lr=0.3)))
"""
    assert train(scenes, text=text, **HALFWAY) == 0
    checkpoint = torch.load("run/iter_2.pth", weights_only=True)
    for member in [] if has_part_names else checkpoint["optimizer"]["members"]:
        del member["param_groups"][0]["part"]
    torch.save(checkpoint, "half.pth")
    assert run("train", "run/exp.py", "--resume", "half.pth", "--work-dir", "again") == 0
    assert_same_weights("run", "again")


def test_a_resumed_run_takes_the_configs_rate_and_length(scenes, capsys):
    assert train(scenes, **HALFWAY) == 0
    settings = HALFWAY | {"optim_wrapper__optimizer__rest__lr": 0.01, "train_cfg__max_iters": 6}
    assert train(scenes, "--resume", "run/iter_2.pth", folder="new", **settings) == 0
    # A cosine over six steps, from its third.
    assert list(logged("lr", "new").values())[:3] == pytest.approx([0.0075, 0.005, 0.0025])
    assert "changes from 0.002 to 0.01" in capsys.readouterr().out


def test_a_schedule_that_follows_validation_resumes_from_its_state(scenes):
    text = """
train_cfg = dict(max_iters=6, val_interval=1)
default_hooks = dict(checkpoint=dict(interval=3))
param_scheduler = [dict(type='ReduceOnPlateauLR', monitor='phrase/recall@0.5', rule='greater',
    patience=0, threshold=2, threshold_rule='abs', factor=0.5, end=100)]
"""
    assert train(scenes, text=text) == 0
    assert train(scenes, "--resume", "run/iter_3.pth", text=text, folder="again") == 0
    assert logged("lr", "again") == {4: 5e-4, 5: 2.5e-4, 6: 1.25e-4}
    assert_same_weights("run", "again")


def test_what_cannot_be_resumed_changes_nothing(scenes, capsys):
    assert train(scenes) == 0
    before = outputs()
    reworded, resplit, other_photo = (shutil.copytree(scenes, Path(name)) for name in "abc")
    file = reworded / "region_descriptions.json"
    write(file, file.read_text().replace("red", "pink"))
    write(resplit / "splits.json", {"train": list(range(1, 27)), "val": [27, 28, 29]})
    shutil.copy(scenes / "images/36.png", other_photo / "images/1.png")
    for data in (reworded, resplit, other_photo):
        assert train(data, "--resume", train_cfg__max_iters=8) == 1
        assert "trained on other data" in capsys.readouterr().err
    for settings, message in (
        ({"optim_wrapper__optimizer__rest__lr": 0.1}, "Raise train_cfg.max_iters"),
        ({"train_cfg__max_iters": 2}, "has done 4 steps"),
        ({"model__frozen": "[text_encoder]", "train_cfg__max_iters": 8}, "other optimizers"),
    ):
        assert train(scenes, "--resume", **settings) == 1
        assert message in capsys.readouterr().err
    assert train(scenes, "--resume", "--val-data", reworded, train_cfg__max_iters=8) == 1
    assert "validated on other data" in capsys.readouterr().err
    assert outputs() == before
    moved = shutil.copytree(scenes, Path("moved"))
    assert train(moved, "--resume", train_cfg__max_iters=5) == 0


@pytest.mark.parametrize("settings", [{}, NO_VALIDATION])
def test_resuming_keeps_a_calibrated_threshold(scenes, settings):
    assert train(scenes, **settings) == 0
    write(Path("run/model/model.json"), card() | {"threshold": 0.123})
    before = outputs()
    assert train(scenes, "--resume", **settings) == 0
    assert outputs() == before
    assert train(scenes, "--resume", train_cfg__max_iters=5, **settings) == 0
    (earlier,) = Path("run").glob("earlier_*")
    assert card(earlier)["threshold"] == 0.123 != card()["threshold"]


def test_a_diverging_run_keeps_its_checkpoint(scenes, capsys):
    assert train(scenes, **NO_VALIDATION) == 0
    for interval in (1, 100):  # caught in the weights, and in the loss
        settings = {"train_cfg__max_iters": 9, "default_hooks__checkpoint__interval": interval}
        settings |= NO_VALIDATION | {"optim_wrapper__optimizer__rest__lr": 1e38}
        assert train(scenes, "--resume", **settings) == 1
        assert "Earlier checkpoints are untouched" in capsys.readouterr().err
        for path in Path("run").glob("*.pth"):
            weights = torch.load(path, weights_only=True)["state_dict"].values()
            assert all(value.isfinite().all() for value in weights)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_checkpoints_run_no_code(scenes, capsys):
    assert train(scenes, **NO_VALIDATION) == 0
    checkpoint = torch.load("run/iter_4.pth", weights_only=True)
    checkpoint["meta"]["config"] = "import os; os.mkdir('ran')"
    torch.save(checkpoint, "with_config.pth")
    assert train(scenes, "--resume", "with_config.pth", train_cfg__max_iters=5) == 0
    torch.save(checkpoint | {"extra": Payload()}, "bad.pth")
    assert train(scenes, "--resume", "bad.pth") == train(scenes, load_from="bad.pth") == 1
    assert run("test", "dbnet_demo", "bad.pth", "--data", scenes) == 1
    assert run("detect", scenes / "images/1.png", "--text", "a", "--model", "bad.pth") == 1
    assert capsys.readouterr().err.count("could run code") == 4
    assert not Path("ran").exists()
