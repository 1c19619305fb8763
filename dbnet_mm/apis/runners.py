"""Building the Runner."""

import itertools
import logging
import os
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from dbnet_mm import plugin  # noqa: F401
from dbnet_mm.apis.prepare import unreadable_report
from dbnet_mm.data.tables.cache import describe
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.utils.errors import import_modules

_RUNS = itertools.count(1)


def _is_for_users(record: logging.LogRecord) -> bool:
    """mmengine warns about its own use of its file backends at every checkpoint."""
    return not str(record.msg).startswith(('"FileClient"', '"HardDiskBackend"'))


def _fit_loader_to_machine(loader: dict) -> None:
    if torch.cuda.is_available():
        loader.setdefault("pin_memory", True)
        return
    # Workers compete with a model that runs on the CPU.
    loader["num_workers"] = min(loader.get("num_workers", 0), (os.cpu_count() or 1) // 2)
    if not loader["num_workers"]:
        loader["persistent_workers"] = False


def make_runner(cfg: Config) -> Runner:
    import_modules(cfg.get("custom_imports", {}).get("imports", []))
    for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
        if loader := cfg.get(name):
            _fit_loader_to_machine(loader)
    # mmengine shares loggers by name, and names runs by the second.
    cfg.setdefault("experiment_name", f"{Path(cfg.work_dir).name}_{next(_RUNS)}")
    runner = RUNNERS.build(cfg) if "runner_type" in cfg else Runner.from_cfg(cfg)
    runner.logger.addFilter(_is_for_users)
    return runner


def log_data(runner: Runner, table: PhraseTable, images: np.ndarray) -> None:
    if runner.rank == 0:
        unreadable = unreadable_report(table, images, detector_of(runner).text_encoder)
        runner.logger.info("\n".join(filter(None, ["Data", describe(table), unreadable])))
