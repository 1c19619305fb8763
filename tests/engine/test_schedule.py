import math

import pytest
import torch
from mmdet.registry import PARAM_SCHEDULERS
from short_runs import NO_VALIDATION, logged, train

from dbnet_mm.apis.config import load_config
from dbnet_mm.engine.schedule import PhaseScheduleHook


def rates(config, steps):
    """The rate at each step, from 1, with the schedulers built as the Runner builds them."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    schedulers = [
        PARAM_SCHEDULERS.build({"end": steps, "optimizer": optimizer, **scheduler})
        for scheduler in load_config(config).param_scheduler
    ]
    found = []
    for _ in range(steps):
        found.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return found


def test_the_papers_phases_stretch_with_the_run():
    hook = PhaseScheduleHook(load_config("dbnet_vgg16_vg").default_hooks.schedule.phases)
    assert [bool(hook.frozen_at(step, 300_000)) for step in (0, 49_999, 50_000)] == [1, 1, 0]
    assert [bool(hook.frozen_at(step, 3)) for step in range(3)] == [1, 0, 0]
    assert rates("dbnet_vgg16_vg", 3) == [1, 1, 0.1]
    assert rates("dbnet_vgg16_vg", 300) == [1] * 200 + [0.1] * 100


@pytest.mark.parametrize(("steps", "warmup"), [(1, 1), (7, 1), (40, 10), (700, 30)])
def test_warm_up_and_cosine(steps, warmup):
    cosine = [(1 + math.cos(math.pi * step / steps)) / 2 for step in range(steps)]
    expected = [min((step + 1) / warmup, 1) * value for step, value in enumerate(cosine)]
    assert rates("dbnet_demo", steps) == pytest.approx(expected, rel=1e-9)


def test_a_users_scheduler_replaces_ours(scenes):
    text = "param_scheduler = [dict(type='MultiStepLR', milestones=[2], gamma=.5, by_epoch=False)]"
    assert train(scenes, text=text, **NO_VALIDATION) == 0
    assert logged("lr") == {1: 2e-3, 2: 2e-3, 3: 1e-3, 4: 1e-3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("param_scheduler = [dict(type='MultiStepLR', milestones=[2])]", "by_epoch=False"),
        ("default_hooks = dict(schedule=dict(phases=[dict(freeze=['haed'])]))", "'haed'"),
        ("train_cfg = dict(_delete_=True, by_epoch=True, max_epochs=1)", "never ends"),
    ],
)
def test_a_schedule_that_would_be_ignored_is_refused(text, message, scenes, capsys):
    assert train(scenes, text=text) == 1
    assert message in capsys.readouterr().err


def test_rates_scale_with_the_batch(scenes):
    text = "optim_wrapper = dict(optimizer=dict(head=dict(prefix='head', type='SGD', lr=0.4)))"
    assert train(scenes, "--auto-scale-lr", text=text, **NO_VALIDATION) == 0
    assert (logged("rest_lr")[1], logged("head_lr")[1]) == (2e-3 * 2 / 8, 0.4 * 2 / 8)
