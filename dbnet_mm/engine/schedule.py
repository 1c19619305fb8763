"""Training phases as fractions of the run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dbnet_mm.engine.loop import detector_of


@dataclass(frozen=True)
class Phase:
    until: float = 1.0  # share of max_iters at which it ends
    lr_scale: float = 1.0
    freeze: Sequence[str] = ()  # names of submodules


@HOOKS.register_module()
class PhaseScheduleHook(Hook):
    """Sets the learning rates and what is frozen from the iteration alone.

    So a resumed run is in the right phase, and a shorter ``max_iters`` keeps every phase.

    Args:
        phases: the fields of :class:`Phase` for each, in order.
        warmup: iterations of linear warm-up, at most a quarter of the run.
        cosine: let the rates fall to zero along a cosine.
    """

    priority = "HIGHEST"  # before the rate is logged

    def __init__(self, phases: Sequence[dict] = (), warmup: int = 0, cosine: bool = False) -> None:
        self.phases = [Phase(**phase) for phase in phases] or [Phase()]
        self.warmup, self.cosine = warmup, cosine
        self._current: int | None = None
        self._paused: list = []

    def phase_at(self, step: int, steps: int) -> int:
        ended = sum(step >= round(phase.until * steps, 6) for phase in self.phases)
        return min(ended, len(self.phases) - 1)

    def lr_scale_at(self, step: int, steps: int) -> float:
        scale = self.phases[self.phase_at(step, steps)].lr_scale
        scale *= min((step + 1) / max(min(self.warmup, steps // 4), 1), 1)
        return scale * (1 + math.cos(math.pi * step / steps)) / 2 if self.cosine else scale

    def _enter(self, runner: Runner, index: int) -> None:
        for parameter in self._paused:
            parameter.requires_grad_(True)
        frozen = self.phases[index].freeze
        modules = map(detector_of(runner).get_submodule, frozen)
        self._paused = [p for module in modules for p in module.parameters() if p.requires_grad]
        for parameter in self._paused:
            parameter.requires_grad_(False)
        self._current = index
        if len(self.phases) > 1:
            runner.logger.info(f"Phase {index + 1}; frozen: {', '.join(frozen) or 'nothing'}")

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if (index := self.phase_at(runner.iter, runner.max_iters)) != self._current:
            self._enter(runner, index)
        scale = self.lr_scale_at(runner.iter, runner.max_iters)
        for group in runner.optim_wrapper.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * scale
