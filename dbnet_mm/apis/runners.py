"""Building the Runner."""

import itertools
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmdet.registry import RUNNERS
from mmengine.config import Config
from mmengine.logging import MessageHub
from mmengine.runner import Runner

from dbnet_mm import plugin  # noqa: F401
from dbnet_mm.apis.prepare import unreadable_report
from dbnet_mm.data.tables.cache import describe
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.engine.runner import DBNetRunner
from dbnet_mm.utils.errors import InputError

_RUNS = itertools.count(1)
# How mmengine, mmdet and torch refuse a setting.
_REFUSALS = (KeyError, TypeError, ValueError, AssertionError, AttributeError)


def experiment_name(cfg: Config) -> str:
    """A new one each time: mmengine shares loggers by name, and names runs by the second."""
    return cfg.get("experiment_name") or f"{Path(cfg.work_dir).name}_{next(_RUNS)}"


def fit_to_machine(loader: dict) -> dict:
    """A data loader's settings, for the hardware that there is."""
    if torch.cuda.is_available():
        return {"pin_memory": True, **loader}
    # Workers compete with a model that runs on the CPU.
    workers = min(loader.get("num_workers", 0), (os.cpu_count() or 1) // 2)
    return {**loader, "num_workers": workers} | ({} if workers else {"persistent_workers": False})


def build_runner(cfg: Config) -> Runner:
    return RUNNERS.build(cfg) if cfg.get("runner_type") else DBNetRunner.from_cfg(cfg)


@contextmanager
def config_faults(cfg: Config) -> Iterator[None]:
    """Report a failure to build what the config describes as one message.

    Once the steps have begun, a failure is not the config's, and keeps its traceback.
    """
    earlier = MessageHub.get_current_instance()
    try:
        yield
    except InputError:
        raise
    except _REFUSALS as error:
        hub = MessageHub.get_current_instance()
        if hub is not earlier and hub.get_info("loop_stage"):
            raise
        frame: Any = traceback.extract_tb(error.__traceback__)[-1]
        cause = str(error.args[0] if len(error.args) == 1 else error)
        raise InputError(
            f"{Path(cfg.filename or 'The config').name} cannot be used: "
            f"{cause.partition(' Please check whether')[0]} "
            f"({type(error).__name__} in {Path(frame.filename).name}, line {frame.lineno})"
        ) from error


def log_data(runner: Runner, table: PhraseTable, images: np.ndarray) -> None:
    if runner.rank == 0:
        unreadable = unreadable_report(table, images, detector_of(runner).text_encoder)
        runner.logger.info("\n".join(filter(None, ["Data", describe(table), unreadable])))
