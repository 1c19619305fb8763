"""Registers every component with mmdet: ``custom_imports = dict(imports=['dbnet_mm.plugin'])``."""

from dbnet_mm import models
from dbnet_mm.data import dataset, mirrored, sampler, transforms
from dbnet_mm.engine import (
    checkpoints,
    compiling,
    feature_cache,
    log,
    loop,
    optimizer,
    runner,
    schedule,
    shape_order,
    teaching,
    validation,
    vocabulary,
)
from dbnet_mm.evaluation import metric

__all__ = [
    "checkpoints",
    "compiling",
    "dataset",
    "feature_cache",
    "log",
    "loop",
    "metric",
    "mirrored",
    "models",
    "optimizer",
    "runner",
    "sampler",
    "schedule",
    "shape_order",
    "teaching",
    "transforms",
    "validation",
    "vocabulary",
]
