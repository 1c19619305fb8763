"""mmengine's Runner, with a quiet start and a safe choice of device."""

import logging
from pathlib import Path
from typing import Any

import mmengine.device.utils
from mmdet.registry import RUNNERS
from mmengine.device import get_device
from mmengine.dist import master_only
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from torch import nn

from dbnet_mm.utils.files import atomic_file
from dbnet_mm.utils.outputs import Kind, free_name

_CONFIG_HEADER = "# Written by dbnet-mm: the settings of the run in this folder."
_DUMPED_CONFIG = Kind("a run's config", rb"\A# Written by dbnet-mm")


def _is_for_users(record: logging.LogRecord) -> bool:
    """mmengine warns about its own use of its file backends at every checkpoint."""
    return not str(record.msg).startswith(('"FileClient"', '"HardDiskBackend"'))


@RUNNERS.register_module()
class DBNetRunner(Runner):
    """Takes the same arguments as ``Runner``, on which the configs also run.

    The environment, the config and the list of hooks go to the log file only. The config is
    written to the work folder with the run's first output, and never over a user's file.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # As in detection: MPS is untested, and its asynchronous copies have corrupted data.
        if get_device() == "mps":
            mmengine.device.utils.DEVICE = "cpu"
        self._is_starting = True
        super().__init__(*args, **kwargs)
        self._is_starting = False

    def build_logger(self, *args: Any, **kwargs: Any) -> MMLogger:
        logger = super().build_logger(*args, **kwargs)
        logger.addFilter(_is_for_users)
        terminal = logger.handlers[0]
        terminal.addFilter(lambda record: record.levelno > logging.INFO or not self._is_starting)
        return logger

    def wrap_model(self, model_wrapper_cfg: dict | None, model: nn.Module) -> nn.Module:
        if self._train_loop is None:  # testing exchanges no gradients
            return model.to(get_device())
        if self.distributed and model_wrapper_cfg is None and get_device() == "cpu":
            model_wrapper_cfg = {
                "type": "MMDistributedDataParallel",
                "device_ids": None,
                "broadcast_buffers": False,
                "find_unused_parameters": self.cfg.get("find_unused_parameters", False),
            }
        return super().wrap_model(model_wrapper_cfg, model)

    @master_only
    def dump_config(self) -> None:
        if self._is_starting:
            return
        source = self.cfg.filename or f"{self.timestamp}.py"
        path = Path(self.work_dir, Path(source).name).with_suffix(".py")
        with atomic_file(free_name(path, _DUMPED_CONFIG, [source])) as draft:
            draft.write_text(f"{_CONFIG_HEADER}\n{self.cfg.pretty_text}", encoding="utf-8")
