import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, options, run, save_image, write, write_genome
from mmengine.runner import Runner
from safetensors.torch import load_file

from dbnet_mm.apis.config import load_config, point_at_data
from dbnet_mm.apis.data_options import DataOptions
from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.engine.schedule import PhaseScheduleHook

# The paper's phases and optimizers, with flips and dropout, on the demo's small model.
PHASED = """
_base_ = '{{$DBNET_MM_CONFIGS:configs}}/dbnet_demo.py'
custom_imports = dict(imports=['dbnet_mm.plugin', 'spies'])
model = dict(head=dict(dropout=0.3))
train_cfg = dict(max_iters=12, val_interval=8)
train_dataloader = dict(batch_size=2, num_workers=1, dataset=dict(
    pipeline=[dict(type='PhraseSafeFlip'), dict(type='PackPhraseInputs')]))
optim_wrapper = dict(optimizer=dict(
    visual=dict(prefix='region_pathway.backbone', type='SGD', lr=1e-2, momentum=0.9)))
default_hooks = dict(checkpoint=dict(interval=2), schedule=dict(phases=[
    dict(until=1 / 4, freeze=['region_pathway.backbone']), dict(until=2 / 3), dict(lr_scale=0.1)]))
custom_hooks = [dict(type='SpyHook')]
find_unused_parameters = True
log_level = 'WARNING'
"""
SPIES = """
import os
import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import runner as runners

@HOOKS.register_module(force=True)
class SpyHook(Hook):
    def after_train_iter(self, runner, **_):
        model = getattr(runner.model, 'module', runner.model)
        parts = model.region_pathway.backbone, model.text_encoder
        sums = [sum(p.double().abs().sum().item() for p in part.parameters()) for part in parts]
        with open(f'{runner.work_dir}/weights{runner.rank}.txt', 'a') as file:
            print(*sums, file=file)

    def before_save_checkpoint(self, runner, checkpoint):
        def die(checkpoint, path, **_):
            with open(path, 'w') as file:
                file.write('half')
            os._exit(9)

        if os.environ.get('DIE_SAVING') == str(runner.iter + 1):
            runners.save_checkpoint = die
"""


@pytest.fixture
def phased(tmp_path, monkeypatch):
    write(tmp_path / "spies.py", SPIES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHON", sys.executable)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PORT", str(probe.getsockname()[1]))
    return write(tmp_path / "phased.py", PHASED)


def train(data, *flags, **settings):
    settings = {"train_cfg__max_iters": 4, "log_level": "WARNING"} | settings
    return run(
        "train", "dbnet_demo", "--data", data, "--work-dir", "run", *flags, *options(**settings)
    )


def assert_same_weights(first, second):
    a, b = (load_file(Path(folder, "model/model.safetensors")) for folder in (first, second))
    torch.testing.assert_close(a, b, atol=0, rtol=0)


def test_the_demo_learns_and_reads_the_text(demo_dir):
    metrics = json.loads((demo_dir / "metrics.json").read_text())
    recall = metrics["localization"]["recall"][4][0]
    assert recall >= 0.95
    assert metrics["shuffled_phrases"]["localization"]["recall"][4][0] < recall - 0.1
    assert (demo_dir / "results.png").is_file() and (demo_dir / "calibration.png").is_file()


def test_the_papers_schedule():
    settings = load_config("dbnet_vgg16_vg").default_hooks.schedule
    hook = PhaseScheduleHook(settings.phases)
    steps = 0, 49_999, 50_000, 199_999, 200_000, 299_999
    assert [hook.phase_at(step, 300_000) for step in steps] == [0, 0, 1, 1, 2, 2]
    assert [hook.lr_scale_at(step, 3) for step in range(3)] == [1, 1, 0.1]


def test_a_killed_run_resumes_to_the_same_weights(phased, scenes, monkeypatch):
    flags = phased, "--data", scenes, "--work-dir"
    assert run("train", *flags, "whole") == 0
    for step in ("4", "12"):  # these leave checkpoints of the first phase and of the last
        command = [sys.executable, ROOT / "tools/train.py", *flags, "broken", "--resume"]
        command += options(train_dataloader__num_workers=0)
        assert subprocess.run(command, env=os.environ | {"DIE_SAVING": step}).returncode == 9

    loads, load = [], VisualGenomePhraseDataset._train_sample
    monkeypatch.setattr(
        VisualGenomePhraseDataset, "_train_sample", lambda *a: loads.append(a) or load(*a)
    )
    assert (
        run("train", *flags, "broken", "--resume", *options(train_dataloader__num_workers=0)) == 0
    )
    assert len(loads) == 4  # two steps of two images
    assert_same_weights("whole", "broken")
    assert not list(Path("broken").glob(".draft*"))
    assert run("train", *flags, "broken", "--resume") == 0  # nothing is left to do
    assert_same_weights("whole", "broken")


def test_two_ranks_keep_equal_weights_through_all_phases(phased, scenes):
    command = [ROOT / "tools/dist_train.sh", phased, "2", "--data", scenes, "--work-dir", "run"]
    subprocess.run(command, check=True, timeout=300)
    first, second = (Path(f"run/weights{rank}.txt").read_text().splitlines() for rank in (0, 1))
    assert first == second and len(first) == 12
    backbone, text = zip(*map(str.split, first), strict=True)
    assert len(set(backbone[:3])) == 1 and len(set(backbone)) == 10 and len(set(text)) == 12
    assert Path("run/model/model.json").is_file()


def test_ranks_measure_what_one_process_does(phased, scenes, model, monkeypatch):
    """Seven images: by torchrun with a sampler that repeats one, and by a stand-in for srun."""

    def flags(name, **extra):
        settings = options(test_dataloader__batch_size=1, model__precision="fp32", **extra)
        return ["--data", scenes, "--json", f"{name}.json", "--results", name, *settings]

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    subprocess.run(
        [sys.executable, ROOT / "tools/test.py", phased, model, *flags("one")], check=True
    )
    padded = flags("two", test_dataloader__sampler__round_up=True)
    subprocess.run(
        [ROOT / "tools/dist_test.sh", phased, model, "2", *padded], check=True, timeout=300
    )
    srun = "while [[ $1 == --* ]]; do shift; done\nexport SLURM_NTASKS=2 MASTER_PORT=$PORT\n"
    srun += 'for i in 0 1; do SLURM_PROCID=$i SLURM_LOCALID=$i "$@" & done\nwait -n && wait -n\n'
    write(Path("bin/srun"), f"#!/usr/bin/env bash\n{srun}").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").resolve()), prepend=os.pathsep)
    command = [ROOT / "tools/slurm_test.sh", "partition", "job", phased, model, *flags("slurm")]
    subprocess.run(command, check=True, timeout=300)
    for name in ("two", "slurm"):
        for file in ("{}.json", "{}/level_0.txt", "{}/level_2.txt"):
            assert Path(file.format(name)).read_text() == Path(file.format("one")).read_text()


def test_a_diverging_run_keeps_its_checkpoint(scenes, capsys):
    assert train(scenes) == 0
    checkpoint = torch.load("run/iter_4.pth", weights_only=True)
    checkpoint["optimizer"]["members"][0]["param_groups"][0]["initial_lr"] = 1e38
    torch.save(checkpoint, "run/iter_4.pth")
    for interval in (1, 100):  # caught in the weights, and in the loss
        settings = {"train_cfg__max_iters": 9, "default_hooks__checkpoint__interval": interval}
        assert train(scenes, "--resume", **settings) == 1
        assert "Earlier checkpoints are untouched" in capsys.readouterr().err
        for path in Path("run").glob("*.pth"):
            weights = torch.load(path, weights_only=True)["state_dict"].values()
            assert all(value.isfinite().all() for value in weights)


def test_a_second_run_keeps_the_first_model(scenes):
    assert train(scenes) == 0
    first = Path("run/model/model.safetensors").read_bytes()
    assert train(scenes, load_from="run/model", train_cfg__max_iters=2) == 0
    assert [p.read_bytes() for p in Path("run").glob("earlier_*/model/*.safetensors")] == [first]
    assert [p.name for p in Path("run").glob("*.pth")] == ["iter_2.pth"]


def test_batches_without_regions_train_without_nan(tmp_path):
    images = {1: [("a dog", 1, 1, 20, 20)], 2: [], 3: [], 4: [("outside", 900, 900, 5, 5)], 5: []}
    data = write_genome(tmp_path / "data", images, {"train": list(images)})
    write(data / "images/5.jpg", "not a photo")
    assert (
        train(data, train_dataloader__batch_size=1, model__train_cfg__sampler__num_outside=0) == 0
    )
    assert all(w.isfinite().all() for w in load_file("run/model/model.safetensors").values())


def test_three_lines_of_odvg_train_and_test(tmp_path, capsys):
    regions = [
        [],
        [["cups", [[1, 1, 20, 20], [30, 9, 50, 40]]]],
        [["x", [9, 9, 2, 2]], ["cups", [5, 5, 30, 30]]],
    ]
    lines = []
    for number, found in enumerate(regions):
        save_image(tmp_path / f"{number}.jpg")
        grounding = {"regions": [{"phrase": phrase, "bbox": box} for phrase, box in found]}
        lines.append(json.dumps({"filename": f"{number}.jpg", "grounding": grounding}))
    data = write(tmp_path / "data.jsonl", "\n".join(lines))
    assert train(data, log_level="INFO") == 0
    assert "Empty boxes (left out): 1\n    line 3, image 2.jpg" in capsys.readouterr().out
    assert train(data, "--val-data", data) == 0
    other = write(tmp_path / "other.jsonl", "\n".join(lines[1:]))
    assert run("test", "dbnet_demo", "run", "--data", other, "--json", "m.json") == 0
    assert json.loads(Path("m.json").read_text())["localization"]["num_queries"] == 2


def test_the_best_model_may_be_the_starting_one(scenes, model, capsys):
    settings = {"optim_wrapper__optimizer__rest__lr": 0.1, "log_level": "INFO"}
    assert (
        train(scenes, load_from=model, default_hooks__model_folder__keep_best=True, **settings) == 0
    )
    assert_same_weights("run", model.parent)
    printed = capsys.readouterr().out
    assert "Before training (iteration 0)" in printed and "Kept model (iteration 0)" in printed


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_checkpoints_run_no_code(scenes, capsys):
    assert train(scenes) == 0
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


def test_the_standard_runner_needs_only_the_config(scenes):
    cfg = load_config("dbnet_demo", {"train_cfg.max_iters": 2, "log_level": "WARNING"})
    point_at_data(cfg, DataOptions(str(scenes)))
    runner = Runner.from_cfg(cfg)
    runner.train()
    assert 0 <= runner.test()["phrase/recall@0.5"] <= 1
