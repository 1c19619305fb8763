"""Training steps that depend only on the seed, the step and the rank."""

import logging
import multiprocessing
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from mmdet.registry import HOOKS, LOOPS
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import IterBasedTrainLoop, Runner

from dbnet_mm.data.sampler import ResumableSampler
from dbnet_mm.engine.phrase_work import CollateWithPhraseWork
from dbnet_mm.models import DBNetDetector
from dbnet_mm.ops.tensors import to_host
from dbnet_mm.utils.errors import InputError, TrainingDiverged
from dbnet_mm.utils.heap import release_free_memory, reuse_large_blocks
from dbnet_mm.utils.progress import progress

_STEPS_PER_RELEASE = 100


def detector_of(runner: Runner) -> DBNetDetector:
    model: Any = runner.model
    return model.module if is_model_wrapper(model) else model


def step_seed(seed: int, rank: int, step: int) -> int:
    return int(np.random.SeedSequence([seed, step, rank]).generate_state(1)[0])


def _check_loop(runner: Runner) -> None:
    """Refuse what mmengine would accept and then ignore, or never finish."""
    if not isinstance(runner.train_loop, IterBasedTrainLoop):
        if isinstance(runner.train_dataloader.sampler, ResumableSampler):
            raise InputError("ResumableSampler never ends. To train by epoch, use DefaultSampler.")
        return
    schedulers: Any = runner.param_schedulers or []
    for scheduler in schedulers:
        if scheduler.by_epoch and not getattr(scheduler, "need_val_args", False):
            raise InputError(
                f"{type(scheduler).__name__} counts epochs, but this run counts steps. Give it "
                "by_epoch=False, or convert_to_iter_based=True."
            )


def _report_unused(runner: Runner, counts: np.ndarray) -> None:
    """Say which labels the run will not learn from. ``counts`` are the training boxes by phrase."""
    dataset: Any = runner.train_dataloader.dataset
    seen = runner.max_iters * (runner.train_dataloader.batch_size or 1) * runner.world_size
    if seen < len(dataset):
        runner.logger.warning(
            f"This run ends after {seen:,} of the {len(dataset):,} training photos. To use them "
            "all, raise train_cfg.max_iters."
        )
    if dataset.table.info.has_classes and not counts.all():
        names = dataset.table.phrases.take(np.flatnonzero(counts == 0))
        shown = ", ".join(map(repr, names[:10])) + ", ..." * (len(names) > 10)
        runner.logger.warning(f"Classes without a training box, and so not learned: {shown}")


@HOOKS.register_module()
class TrainingStepHook(Hook):
    """What DBNet's steps need in any training loop.

    It gives the model's sampler the training phrases, seeds each step, and stops the run at a
    loss that is not finite.
    """

    priority = "HIGHEST"

    def before_train(self, runner: Runner) -> None:
        _check_loop(runner)
        dataset: Any = runner.train_dataloader.dataset
        detector, counts = detector_of(runner), dataset.phrase_counts()
        if not counts.any():
            raise InputError(f"{dataset.table.info.source}: the training split has no regions.")
        detector.sampler.set_phrase_pool(dataset.table.phrases.take, counts)
        if runner.rank == 0:
            _report_unused(runner, counts)

    def before_train_epoch(self, runner: Runner) -> None:
        if detector_of(runner).device.type == "cpu":
            reuse_large_blocks()

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        torch.manual_seed(step_seed(runner.seed, runner.rank, runner.iter))

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        # The hooks after this one read each loss, and would wait for a GPU each time.
        names = [name for name, value in outputs.items() if torch.is_tensor(value)]
        outputs.update(zip(names, to_host([outputs[name] for name in names]), strict=True))
        if not outputs["loss"].isfinite():
            raise TrainingDiverged(
                f"The loss is {outputs['loss'].item()} at iteration {runner.iter + 1}. Earlier "
                "checkpoints are untouched. Lower the learning rate and start again."
            )
        if self.every_n_train_iters(runner, _STEPS_PER_RELEASE):
            release_free_memory()


@LOOPS.register_module()
class DBNetTrainLoop(IterBasedTrainLoop):
    """mmengine's iteration loop, but it resumes without loading the batches that it skips."""

    def __init__(self, runner: Runner, dataloader: Any, *args: Any, **kwargs: Any) -> None:
        # mmengine starts the workers at once. They must not outlast that, for they would lack the
        # stored regions and the phrase work. The stream never ends, so nothing else restarts them.
        if isinstance(dataloader, dict):
            dataloader = {**dataloader, "persistent_workers": False}
        super().__init__(runner, dataloader, *args, **kwargs)

    def _validate_if_due(self) -> None:
        if self.runner.val_loop is None or self._iter < max(self.val_begin, 1):
            return
        self._decide_current_val_interval()
        if self._iter % self.val_interval == 0 or self._iter == self._max_iters:
            self.runner.val_loop.run()
            self.runner.model.train()

    def _batches(self) -> Iterator[Any]:
        """From the present step on. Forked workers share the model, so they do its phrase work."""
        runner, loader = self.runner, self.dataloader
        context = loader.multiprocessing_context or multiprocessing
        if loader.num_workers and context.get_start_method() == "fork":
            seed_of, detector = partial(step_seed, runner.seed, runner.rank), detector_of(runner)
            collate = loader.collate_fn
            loader.collate_fn = CollateWithPhraseWork(collate, detector, seed_of, self._iter)
        return iter(loader)

    def run(self) -> torch.nn.Module:  # type: ignore[override]
        runner, sampler = self.runner, self.dataloader.sampler
        if not isinstance(sampler, ResumableSampler):
            raise InputError(
                "DBNetTrainLoop needs ResumableSampler. For another sampler, set "
                "train_cfg.type=IterBasedTrainLoop."
            )
        del self.dataloader_iterator  # it began at step 0, before any checkpoint was read
        sampler.seed, sampler.start = runner.seed, self._iter * (self.dataloader.batch_size or 1)
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        self._validate_if_due()  # an interrupted run may not have finished it

        batches = self._batches()
        steps = range(self._iter, self._max_iters)
        is_silent = runner.logger.handlers[0].level > logging.INFO
        runner.model.train()
        for _ in progress(steps, "Training") if is_silent else steps:
            self.run_iter(next(batches))
            self._validate_if_due()
            if self.stop_training:
                break
        del batches
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model
