"""A training loop whose every step depends only on the seed, the step and the rank."""

import logging
from typing import Any

import numpy as np
import torch
from mmdet.registry import LOOPS
from mmengine.dist import broadcast_object_list
from mmengine.model import is_model_wrapper
from mmengine.runner import IterBasedTrainLoop, Runner

from dbnet_mm.data.sampler import ResumableSampler
from dbnet_mm.models import DBNetDetector
from dbnet_mm.utils.errors import InputError, TrainingDiverged
from dbnet_mm.utils.heap import release_free_memory, reuse_large_blocks
from dbnet_mm.utils.progress import progress

_STEPS_PER_RELEASE = 100


def detector_of(runner: Runner) -> DBNetDetector:
    model: Any = runner.model
    return model.module if is_model_wrapper(model) else model


@LOOPS.register_module()
class DBNetTrainLoop(IterBasedTrainLoop):
    """mmengine's iteration loop, resuming exactly and without loading the skipped batches.

    It also gives the model's sampler the training phrases, and stops at a loss that is not finite.
    """

    def _bind_phrases(self) -> None:
        dataset: Any = self.dataloader.dataset
        counts = dataset.phrase_counts()
        if not counts.any():
            raise InputError(f"{dataset.table.info.source}: the training split has no regions.")
        detector_of(self.runner).sampler.set_phrase_pool(dataset.table.phrases.take, counts)

    def _validation_is_due(self) -> bool:
        if self.runner.val_loop is None or self._iter < max(self.val_begin, 1):
            return False
        self._decide_current_val_interval()
        return self._iter % self.val_interval == 0 or self._iter == self._max_iters

    def run(self) -> torch.nn.Module:  # type: ignore[override]
        runner, sampler = self.runner, self.dataloader.sampler
        if not isinstance(sampler, ResumableSampler):
            raise InputError(
                "DBNetTrainLoop needs train_dataloader.sampler.type='ResumableSampler'."
            )
        del self.dataloader_iterator  # it began at step 0, before any checkpoint was read
        seed = [runner.seed]
        broadcast_object_list(seed)
        sampler.seed, sampler.start = seed[0], self._iter * (self.dataloader.batch_size or 1)
        self._bind_phrases()
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        if self._validation_is_due():  # the interrupted run may not have finished it
            runner.val_loop.run()

        if detector_of(runner).device.type == "cpu":
            reuse_large_blocks()
        batches = iter(self.dataloader)
        steps = range(self._iter, self._max_iters)
        is_silent = runner.logger.handlers[0].level > logging.INFO
        runner.model.train()
        for step in progress(steps, "Training") if is_silent else steps:
            batch = next(batches)
            state = np.random.SeedSequence([seed[0], step, runner.rank]).generate_state(1)
            torch.manual_seed(int(state[0]))
            self.run_iter(batch)
            if self._iter % _STEPS_PER_RELEASE == 0:
                release_free_memory()
            if self._validation_is_due():
                runner.val_loop.run()
                runner.model.train()
            if self.stop_training:
                break
        del batches
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model

    def run_iter(self, data_batch: Any) -> None:
        runner, step = self.runner, self._iter
        runner.call_hook("before_train_iter", batch_idx=step, data_batch=data_batch)
        losses = runner.model.train_step(data_batch, optim_wrapper=runner.optim_wrapper)
        if not losses["loss"].isfinite():
            raise TrainingDiverged(
                f"The loss is {losses['loss'].item()} at iteration {step + 1}. Earlier checkpoints "
                "are untouched. Lower the learning rate and start again."
            )
        runner.call_hook("after_train_iter", batch_idx=step, data_batch=data_batch, outputs=losses)
        self._iter += 1
