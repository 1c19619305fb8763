"""Which photos a test scores, what it writes, and what it may write over."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import run, write
from short_runs import config, measure, train, write_odvg

from dbnet_mm.apis.testing import held_out_split
from dbnet_mm.data.tables.cache import open_table
from dbnet_mm.engine.provenance import trained_mask
from dbnet_mm.storage.model_folder import ModelCard, pack_digests, trained_digests

LEFT_OUT = "photos that the model was trained on, left out"


def cups(name, count, width):
    """A photo is the same as one of another set if it is equally wide."""
    return write_odvg(Path(f"{name}.jsonl"), [[["a cup", [1, 1, 20, 20]]]] * count, width)


def scored(data, *flags):
    figures = measure("run", data, *flags)
    return figures["localization"]["num_queries"], figures["notes"].get(LEFT_OUT)


def test_photos_are_recognized_under_any_name(capsys):
    first, second = cups("a", 10, 60), cups("b", 3, 100)
    assert train(first, "--val-data", second) == 0
    assert run("test", config(), "run", "--data", first) == 1
    assert run("calibrate", "--model", "run", "--data", first) == 1
    assert capsys.readouterr().err.count("trained on all 10 photos") == 2
    assert scored(second) == (3, None)
    assert scored(cups("mixed", 12, 68)) == (10, 2)
    assert scored(cups("one_more", 11, 60))[0] == 1
    notes = measure("run", first, "--split", "all")["notes"]
    assert notes["photos that the model was trained on, scored too"] == 10

    # A model has also seen what its starting weights had.
    assert train(cups("c", 1, 200), load_from="run/model") == 0
    assert scored(cups("mixed", 12, 68)) == (10, 2)


def test_results_without_a_copied_photo_can_be_evaluated(scenes):
    data = shutil.copytree(scenes, Path("data"))
    shutil.copy(data / "images/1.png", data / "images/36.png")
    assert train(data, val_dataloader=None) == 0
    assert scored(data, "--results", "out")[1] == 1
    assert run("evaluate", "out", "--data", data) == 0


def test_the_training_source_gives_only_its_test_photos():
    data = cups("a", 20, 60)
    assert train(data) == 0
    assert scored(data) == (2, None)
    with data.open("a") as file:
        file.write("\n" + cups("extra", 1, 100).read_text())
    queries, left_out = scored(shutil.copy(data, "copy.jsonl"))
    assert queries + (left_out or 0) == 2


def test_marks_of_format_1_still_hold_photos_out():
    table = open_table(cups("a", 10, 60))
    for marks, split in ((["other"], "all"), ([table.info.digest], "test")):
        assert held_out_split(table, trained_mask(table, ModelCard({}, trained_on=marks))) == split


def test_digests_are_stored_compactly():
    digests = np.random.default_rng(0).integers(1, 2**64, 108_000, np.uint64)
    packed = pack_digests(np.append(digests, np.uint64(0)))
    assert len(packed) == 1_152_000
    assert np.array_equal(trained_digests(ModelCard({}, trained_photos=packed)), np.sort(digests))


@pytest.mark.parametrize(
    ("flag", "name", "file"),
    [
        ("--json", "notes.json", "notes.json"),
        ("--out", "proposals.pkl", "proposals.pkl"),
        ("--results", "out", "out/results.json"),
        ("--results", "out", "out/level_1.txt"),
        ("--results", "out", "out/protocol/notes.txt"),
    ],
)
def test_no_output_replaces_a_users_file(flag, name, file, scenes, tiny_owlvit, capsys):
    mine = write(Path(file), '{"mine": 1}')
    assert run("test", config(), tiny_owlvit, "--data", scenes, flag, name) == 1
    assert name in capsys.readouterr().err and mine.read_text() == '{"mine": 1}'


def test_result_files_give_the_same_figures(tiny_owlvit, scenes, capsys):
    direct = measure(
        tiny_owlvit, scenes, "--results", "out", "--show-dir", "show", "--out", "p.pkl"
    )
    assert run("evaluate", "out", "--data", scenes, "--json", "again.json") == 0
    assert json.loads(Path("again.json").read_text()) == direct
    assert "built, not the official" in capsys.readouterr().out
    assert len(list(Path("show").iterdir())) == len(pickle.loads(Path("p.pkl").read_bytes())) == 7

    measure(tiny_owlvit, scenes, "--results", "out", "--level", "0")
    assert {p.name for p in Path("out").iterdir()} == {"level_0.txt", "protocol", "results.json"}


def test_evaluate_refuses_other_data(tiny_owlvit, scenes, tmp_path, capsys):
    measure(tiny_owlvit, scenes, "--results", "out")
    moved = shutil.copytree(scenes, tmp_path / "moved")
    assert run("evaluate", "out", "--data", moved) == 0
    write(moved / "splits.json", {"test": [1, 2]})
    assert run("evaluate", "out", "--data", moved) == 1
    file = moved / "region_descriptions.json"
    write(file, file.read_text().replace("red", "pink"))
    assert run("evaluate", "out", "--data", moved) == 1
    shutil.rmtree("out/protocol")
    assert run("evaluate", "out", "--data", scenes) == 1
    errors = capsys.readouterr().err
    assert all(part in errors for part in ("another test split", "differ", "no phrase table"))


def test_the_browser_draws_labelled_regions(scenes):
    assert run("browse", "dbnet_demo", "--data", scenes, "--output-dir", "b", "--show-num", 3) == 0
    assert len(list(Path("b").glob("*_labels.jpg"))) == 3
