"""Schedules that stretch with ``train_cfg.max_iters``, so that a shorter run keeps every phase.

The Runner gives ``max_iters`` as ``end`` to each scheduler that has ``by_epoch=False`` and no
``end`` of its own. mmengine's ``CosineAnnealingLR`` therefore stretches as it is.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mmdet.registry import HOOKS, PARAM_SCHEDULERS
from mmengine.hooks import Hook
from mmengine.optim import LinearLR, MultiStepLR, OptimWrapper
from mmengine.runner import Runner
from torch import nn

from dbnet_mm.engine.loop import detector_of
from dbnet_mm.utils.errors import InputError


def step_at(share: float, steps: int) -> int:
    """The first step after ``share`` of a run. A sixth of 300,000 is exactly 50,000."""
    if not 0 <= share <= 1:
        raise InputError(f"A share of the run is a number from 0 to 1, not {share}.")
    return math.ceil(round(share * steps, 6))


@PARAM_SCHEDULERS.register_module()
class WarmupLR(LinearLR):
    """Raises the rates linearly over the first ``steps``, or a quarter of a shorter run."""

    def __init__(self, optimizer: OptimWrapper, steps: int, end: int, by_epoch: bool) -> None:
        steps = max(min(steps, end // 4), 1)
        super().__init__(optimizer, start_factor=1 / steps, end=steps, by_epoch=by_epoch)


@PARAM_SCHEDULERS.register_module()
class RelativeMultiStepLR(MultiStepLR):
    """``MultiStepLR`` whose ``milestones`` are shares of the run, such as 2/3."""

    def __init__(
        self,
        optimizer: OptimWrapper,
        milestones: Sequence[float],
        end: int,
        by_epoch: bool,
        gamma: float = 0.1,
    ) -> None:
        steps = [step_at(share, end) for share in milestones]
        super().__init__(optimizer, milestones=steps, gamma=gamma, end=end, by_epoch=by_epoch)


@dataclass(frozen=True)
class Phase:
    until: float = 1.0  # the share of the run at which it ends
    freeze: Sequence[str] = ()  # names of submodules


@HOOKS.register_module()
class PhaseScheduleHook(Hook):
    """Freezes parts of the model for parts of the run. The rates are ``param_scheduler``'s job.

    The phase follows from the step alone, so a resumed run is in the right one.

    Args:
        phases: the fields of :class:`Phase` for each, in order. After the last, nothing is frozen.
    """

    def __init__(self, phases: Sequence[dict] = ()) -> None:
        self.phases = [Phase(**phase) for phase in phases]
        self._frozen: Sequence[str] = ()
        self._paused: list[nn.Parameter] = []

    def frozen_at(self, step: int, steps: int) -> Sequence[str]:
        return next((p.freeze for p in self.phases if step < step_at(p.until, steps)), ())

    def before_train(self, runner: Runner) -> None:
        for phase in self.phases:  # a mistyped name fails now, not when its phase begins
            for name in phase.freeze:
                detector_of(runner).part(name)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        frozen = self.frozen_at(runner.iter, runner.max_iters)
        if frozen == self._frozen:
            return
        for parameter in self._paused:
            parameter.requires_grad_(True)
        modules = map(detector_of(runner).part, frozen)
        self._paused = [p for module in modules for p in module.parameters() if p.requires_grad]
        for parameter in self._paused:
            parameter.requires_grad_(False)
        self._frozen = frozen
        runner.logger.info(f"Frozen from step {runner.iter + 1}: {', '.join(frozen) or 'nothing'}")
