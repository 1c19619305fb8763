import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, options, run, write
from short_runs import assert_same_weights, train

from dbnet_mm.data.dataset import VisualGenomePhraseDataset

# The paper's phases and optimizers, with flips, sizes and dropout, on the demo's small model.
PHASED = """
_base_ = '{{$DBNET_MM_CONFIGS:configs}}/dbnet_demo.py'
custom_imports = dict(imports=['dbnet_mm.plugin', 'spies'])
model = dict(head=dict(dropout=0.3))
train_cfg = dict(max_iters=12, val_interval=8)
train_dataloader = dict(batch_size=2, num_workers=1, dataset=dict(
    pipeline=[dict(type='PhraseSafeFlip'),
        dict(type='RandomChoiceResize', scales=[(96, 72), (128, 96)], keep_ratio=True),
        dict(type='PackPhraseInputs')]))
optim_wrapper = dict(optimizer=dict(
    visual=dict(prefix='region_pathway.backbone', type='SGD', lr=1e-2, momentum=0.9)))
default_hooks = dict(checkpoint=dict(interval=2), schedule=dict(phases=[
    dict(until=1 / 4, freeze=['region_pathway.backbone'])]))
param_scheduler = [dict(type='WarmupLR', steps=3, by_epoch=False),
    dict(type='RelativeMultiStepLR', milestones=[2 / 3], by_epoch=False)]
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
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHON", sys.executable)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PORT", str(probe.getsockname()[1]))
    return write(tmp_path / "phased.py", PHASED)


def test_the_demo_learns_and_reads_the_text(demo_dir):
    metrics = json.loads((demo_dir / "metrics.json").read_text())
    recall = metrics["localization"]["recall"][4][0]
    assert recall >= 0.95
    assert metrics["shuffled_phrases"]["localization"]["recall"][4][0] < recall - 0.1
    assert (demo_dir / "results.png").is_file() and (demo_dir / "calibration.png").is_file()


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
    # With three validation photos, the ranks also judge on the training photos together.
    command += options(
        default_hooks__model_folder__keep_best=True, val_dataloader__dataset__exclude=[25, 26]
    )
    subprocess.run(command, check=True, timeout=300)
    first, second = (Path(f"run/weights{rank}.txt").read_text().splitlines() for rank in (0, 1))
    assert first == second and len(first) == 12
    backbone, text = zip(*map(str.split, first), strict=True)
    assert len(set(backbone[:3])) == 1 and len(set(backbone)) == 10 and len(set(text)) == 12
    assert Path("run/model/model.json").is_file()
    assert "training recall@0.5" in Path("run/validation.json").read_text()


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


def test_the_best_model_may_be_the_starting_one(scenes, model, capsys):
    settings = {"optim_wrapper__optimizer__rest__lr": 0.1}
    assert (
        train(scenes, load_from=model, default_hooks__model_folder__keep_best=True, **settings) == 0
    )
    assert_same_weights("run", model.parent)
    printed = capsys.readouterr().out
    assert "Before training (iteration 0)" in printed and "Kept model (iteration 0)" in printed
