"""Registers every component with mmdet: ``custom_imports = dict(imports=['dbnet_mm.plugin'])``."""

from dbnet_mm import models
from dbnet_mm.data import dataset, sampler, transforms
from dbnet_mm.engine import (
    checkpoints,
    feature_cache,
    log,
    loop,
    optimizer,
    runner,
    schedule,
    teaching,
    validation,
    vocabulary,
)
from dbnet_mm.evaluation import metric

__all__ = [
    "checkpoints",
    "dataset",
    "feature_cache",
    "log",
    "loop",
    "metric",
    "models",
    "optimizer",
    "runner",
    "sampler",
    "schedule",
    "teaching",
    "transforms",
    "validation",
    "vocabulary",
]
