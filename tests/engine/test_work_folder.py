from pathlib import Path

import pytest
from helpers import run, write
from short_runs import NO_VALIDATION, config, outputs, train

from dbnet_mm.apis import training
from dbnet_mm.apis.config import load_config
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.models import DBNetDetector


def test_a_second_run_keeps_the_first_model(scenes):
    assert train(scenes, **NO_VALIDATION) == 0
    first = Path("run/model/model.safetensors").read_bytes()
    assert train(scenes, load_from="run/model", train_cfg__max_iters=2, **NO_VALIDATION) == 0
    assert [p.read_bytes() for p in Path("run").glob("earlier_*/model/*.safetensors")] == [first]
    assert [p.name for p in Path("run").glob("*.pth")] == ["iter_2.pth"]
    assert load_config("run/exp.py").train_cfg.max_iters == 2
    assert run("test", "run/exp.py", "run/iter_2.pth") == 0  # the dumped config knows the data


def test_a_run_that_fails_early_changes_nothing(scenes, monkeypatch):
    assert train(scenes) == 0
    before = outputs()
    assert train(scenes, text="model = dict(head=dict(type='Typo'))") == 1
    assert train(scenes, optim_wrapper__optimizer__rest__lr=-1) == 1
    assert train(scenes, load_from=write(Path("bad.pth"), "no weights")) == 1

    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(DBNetDetector, "loss", out_of_memory)
    with pytest.raises(MemoryError):  # in the first step, after the starting model was validated
        settings = {"default_hooks.model_folder.keep_best": True, "work_dir": "run"}
        training.train(load_config(config(), settings), DataOptions(str(scenes)))
    assert outputs() == before
    assert not [*Path("run").glob("earlier_*"), *Path("run").glob(".draft*")]


def test_the_users_config_is_never_replaced(scenes):
    text = config().read_text()
    picture = write(Path("calibration.png"), "the user's")
    assert train(scenes, folder=".") == 0
    assert run("test", "exp.py", "model", "--data", scenes, "--work-dir", ".") == 0
    assert Path("exp.py").read_text() == text and picture.read_text() == "the user's"
    assert load_config("exp_2.py").train_dataloader.dataset.data_root == str(scenes)


@pytest.mark.parametrize("name", ["model/__init__.py", "model", "validation.json"])
def test_the_users_files_under_our_names_stay(name, scenes, capsys):
    file = write(Path(name), '{"images": []}')
    assert train(scenes, folder=".") == run("demo", "--work-dir=.") == 1
    assert capsys.readouterr().err.count("Name another work folder") == 2
    assert file.read_text() == '{"images": []}'


def test_the_demo_keeps_a_folder_that_is_not_its_own(capsys):
    file = write(Path("generated_scenes/notes.txt"), "mine")
    assert run("demo", "--work-dir=.") == 1
    assert "exists already" in capsys.readouterr().err and file.read_text() == "mine"
