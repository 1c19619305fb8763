"""The optimizers and the validation steps of the Visual Genome configs."""

from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT
from mmengine.optim import build_optim_wrapper
from mmengine.registry import init_default_scope
from mmengine.runner import IterBasedTrainLoop
from mmengine.runner.utils import calc_dynamic_intervals
from torch import nn
from torch.nn import functional as F

from dbnet_mm.apis.config import import_components, load_config
from dbnet_mm.models.building import build


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("configs/dbnet_*edgebox*.py")), ids=lambda path: path.stem
)
def test_the_edgebox_configs_keep_the_authors_values(path):
    cfg = load_config(path)
    rates = {
        part["prefix"]: (part["type"], part["lr"], part.get("weight_decay", 0))
        for part in cfg.optim_wrapper.optimizer.values()
    }
    assert rates == {
        "": ("Adam", 1e-4, 5e-4),
        "head.slopes": ("Adam", 1e-5, 0),
        "region_pathway.backbone": ("SGD", 1e-3, 5e-4),
    }
    assert (cfg.model.text_encoder.init_std, cfg.model.head.init_std) == (0.1, 0.001)
    assert not (cfg.model.text_encoder.shallow_start or cfg.model.head.shallow_start)


def test_the_cpu_config_has_the_raw_configs_text_pathway_and_optimizers():
    raw, cpu = load_config("dbnet_vgg16_vg"), load_config("dbnet_vgg16_cpu_flickr")
    assert (cpu.model.text_encoder, cpu.model.head) == (raw.model.text_encoder, raw.model.head)
    assert cpu.optim_wrapper == raw.optim_wrapper


def first_losses(config):
    """Three steps of a config's text pathway, on features that are as large as VGG's."""
    cfg = load_config(config)
    import_components(cfg)
    init_default_scope("mmdet")
    torch.manual_seed(0)
    text = build(cfg.model.text_encoder)
    head = build(cfg.model.head, text_channels=2048, region_channels=4096)
    model = nn.ModuleDict({"text_encoder": text, "head": head})
    optimizer = build_optim_wrapper(model, cfg.optim_wrapper)
    tokens, losses = text.tokenize(["a man", "a red shirt"]), []
    for _ in range(3):
        weights, biases = head(text(tokens))
        logits = weights @ (0.55 * torch.randn(4096, 2)).relu() + biases[:, None]
        losses.append(2 * F.binary_cross_entropy_with_logits(logits, torch.eye(2)))
        optimizer.update_params(losses[-1])
    return [loss.item() for loss in losses]


def test_the_raw_config_starts_without_the_leap_of_the_authors_rates():
    assert max(first_losses("dbnet_vgg16_vg")) < 3  # chance is 2 log 2 = 1.39
    assert max(first_losses("dbnet_vgg16_edgebox_vg")) > 9


def test_validation_starts_early():
    schedule, steps = load_config("dbnet_vgg16_vg").train_cfg, []
    loop = SimpleNamespace()
    loop.dynamic_milestones, loop.dynamic_intervals = calc_dynamic_intervals(
        schedule.val_interval, schedule.dynamic_intervals
    )
    for loop._iter in range(1000, 300_001, 1000):
        IterBasedTrainLoop._decide_current_val_interval(loop)
        if loop._iter % loop.val_interval == 0:
            steps.append(loop._iter // 1000)
    assert steps == [2, 4, 10, 20, 30, 40, 50, 100, 150, 200, 250, 300]
