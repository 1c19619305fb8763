"""The lines of the training log."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import LoggerHook
from mmengine.runner import Runner
from torch.nn.utils import get_total_norm
from torch.optim import Optimizer


def named_rates(optimizer: Optimizer) -> dict[str, float]:
    """Each part's rate. Groups without a name, as ``paramwise_cfg`` makes, count once a rate."""
    rates: dict[str, float] = {}
    for number, group in enumerate(optimizer.param_groups):
        if "part" in group or group["lr"] not in rates.values():
            rates[group.get("part", f"group{number}")] = group["lr"]
    return rates


@HOOKS.register_module()
class TrainingLogHook(LoggerHook):
    """mmengine's ``LoggerHook``, with the first and last steps, every rate and the gradient norm.

    mmengine measures the norm only while clipping by it. Otherwise it is measured here, on the
    logged steps alone, as the optimizer receives it.
    """

    def before_train(self, runner: Runner) -> None:
        wrapper: Any = runner.optim_wrapper
        self._first_step, self._norm_is_due = runner.iter, False

        def measure_norm(optimizer: Optimizer, *_: Any) -> None:
            if self._norm_is_due:
                parameters = (p for group in optimizer.param_groups for p in group["params"])
                norm = get_total_norm([p.grad for p in parameters if p.grad is not None])
                runner.message_hub.update_scalar("train/grad_norm", float(norm))
                self._norm_is_due = False

        if getattr(wrapper, "grad_name", None) != "grad_norm":
            wrapper.optimizer.register_step_pre_hook(measure_norm)

    def _is_logged(self, runner: Runner) -> bool:
        is_end = runner.iter == self._first_step or self.is_last_train_iter(runner)
        return is_end or self.every_n_train_iters(runner, self.interval)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if not self._is_logged(runner):
            return
        self._norm_is_due = True
        wrapper: Any = runner.optim_wrapper
        if len(rates := named_rates(wrapper.optimizer)) > 1:
            for name, rate in rates.items():
                runner.message_hub.update_scalar(f"train/{name}_lr", rate)

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self._is_logged(runner):
            scalars, line = runner.log_processor.get_log_after_iter(runner, batch_idx, "train")
            runner.logger.info(line)
            runner.visualizer.add_scalars(scalars, runner.iter + 1, file_path=self.json_log_path)
