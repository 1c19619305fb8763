import os

import pytest
import torch
from short_runs import NO_VALIDATION, assert_same_weights, train

from dbnet_mm.engine.loop import TrainingStepHook
from dbnet_mm.models import CharCNN
from dbnet_mm.models.objective import assigner

WITH_METEOR = """
model = dict(train_cfg=dict(assigner=dict(similarity_thr=0.3)))
train_cfg = dict(max_iters=6)
default_hooks = dict(checkpoint=dict(interval=3))
"""


@pytest.fixture
def own_work(monkeypatch):
    """The phrase work of this process. A forked worker adds only to its own copy of the list."""
    calls = []

    def noting(name, work):
        return lambda *arguments: calls.append(name) or work(*arguments)

    monkeypatch.setattr(assigner, "similar_pairs", noting("METEOR", assigner.similar_pairs))
    monkeypatch.setattr(CharCNN, "tokenize", noting("tokens", CharCNN.tokenize))
    monkeypatch.setattr(os, "cpu_count", lambda: 4)  # enough for two workers
    return calls


def test_workers_do_the_phrase_work_and_change_nothing(scenes, own_work):
    settings = {"text": WITH_METEOR, **NO_VALIDATION}
    assert train(scenes, folder="alone", **settings) == 0
    assert own_work.count("METEOR") == own_work.count("tokens") == 6

    settings |= {"train_dataloader__num_workers": 2, "train_dataloader__persistent_workers": True}
    for folder, flags in (("run", ()), ("resumed", ("--resume", "alone/iter_3.pth"))):
        own_work.clear()
        assert train(scenes, *flags, folder=folder, **settings) == 0
        assert own_work == ["tokens"]  # of one phrase, before the workers start
        assert_same_weights("alone", folder)


def test_work_for_other_phrases_is_not_used(scenes, own_work, monkeypatch):
    """A hook of the user's may draw random numbers before the step does."""
    before = TrainingStepHook.before_train_iter
    monkeypatch.setattr(
        TrainingStepHook, "before_train_iter", lambda *a, **k: (before(*a, **k), torch.rand(9))
    )
    assert train(scenes, folder="alone", text=WITH_METEOR, **NO_VALIDATION) == 0
    assert train(scenes, text=WITH_METEOR, train_dataloader__num_workers=1, **NO_VALIDATION) == 0
    assert own_work.count("METEOR") == 12
    assert_same_weights("alone", "run")
