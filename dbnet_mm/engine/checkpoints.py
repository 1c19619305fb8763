"""Checkpoints that survive a kill, load without running code, and resume exactly."""

import warnings
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import CheckpointLoader, Runner
from torch import nn

from dbnet_mm.engine.loop import detector_of
from dbnet_mm.engine.provenance import card_of, remember_start
from dbnet_mm.engine.work_folder import (
    POINTER_FILE,
    SAFE_SCHEME,
    check_work_folder,
    list_checkpoints,
    take_over,
)
from dbnet_mm.ops.tensors import to_host
from dbnet_mm.storage.migrations import migrate_card
from dbnet_mm.storage.model_folder import CARD_KEY, ModelCard, open_model, trained_digests
from dbnet_mm.utils.errors import InputError, TrainingDiverged
from dbnet_mm.utils.files import atomic_file
from dbnet_mm.utils.weights import check_fit, read_tensors


@CheckpointLoader.register_scheme(SAFE_SCHEME)
def load_from_safe(filename: str, map_location: Any = None) -> dict[str, Any]:
    path = Path(filename.removeprefix(SAFE_SCHEME))
    if not path.is_file():
        stored = open_model(path)
        if stored.weights_file is None:
            raise InputError(f"{path} is neither a checkpoint nor a model folder.")
        meta = {CARD_KEY: msgspec.to_builtins(stored.card), "dataset_meta": {"classes": ()}}
        return {"state_dict": stored.weights(), "meta": meta}
    checkpoint = read_tensors(path)
    checkpoint.get("meta", {}).pop("config", None)  # the Runner would execute it
    return checkpoint


def require_finite(model: nn.Module) -> None:
    state = model.state_dict()
    are_finite = to_host([value.isfinite().all() for value in state.values()])
    for name, is_finite in zip(state, are_finite, strict=True):
        if not is_finite:
            raise TrainingDiverged(
                f"{name} is no longer finite, so nothing was saved. Earlier checkpoints are "
                "untouched. Lower the learning rate and start again."
            )


@HOOKS.register_module()
class AtomicCheckpointHook(Hook):
    """Writes ``iter_N.pth`` every ``interval`` iterations and at the end.

    An older checkpoint goes only when the new one is complete. ``max_keep_ckpts=-1`` keeps all.
    """

    priority = "VERY_LOW"

    def __init__(self, interval: int = 5000, max_keep_ckpts: int = 2) -> None:
        self.interval, self.max_keep_ckpts = interval, max_keep_ckpts

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        if self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner):
            require_finite(detector_of(runner))
            self._save(runner)

    @master_only
    def _save(self, runner: Runner) -> None:
        path = Path(runner.work_dir) / f"iter_{runner.iter + 1}.pth"
        runner.logger.info(f"Saving {path}")
        with atomic_file(path) as draft:
            runner.save_checkpoint(
                str(draft.parent),
                draft.name,
                save_param_scheduler=bool(runner.param_schedulers),
                by_epoch=False,
            )
        with atomic_file(path.with_name(POINTER_FILE)) as draft:
            draft.write_text(str(path))
        if self.max_keep_ckpts > 0:
            for old in list_checkpoints(path.parent)[: -self.max_keep_ckpts]:
                old.unlink()


def _require_same_data(runner: Runner, meta: dict, card: ModelCard, name: str) -> None:
    dataset: Any = runner.train_dataloader.dataset
    before = meta.get("dataset_meta", {})
    is_same = all(before.get(key) == dataset.metainfo[key] for key in ("digest", "split"))
    if card.trained_photos:
        photos = dataset.table.image_digests[dataset.images]
        is_same &= bool(np.isin(photos, trained_digests(card)).all())
    if not is_same:
        raise InputError(
            f"{name} was trained on other data than the {dataset.split} split of "
            f"{dataset.table.info.source}. Resume with the same data, or start a new run from "
            f"these weights with --cfg-options load_from={name}"
        )


def _base_rates(groups: list[dict]) -> list[float]:
    return [group.get("initial_lr", group["lr"]) for group in groups]


def _load_optimizer(runner: Runner, state: dict, name: str) -> list[dict]:
    """Load the moments, but keep the config's settings. Returns the settings that were stored."""
    wrapper: Any = runner.optim_wrapper
    settings = [dict(group) for group in wrapper.optimizer.param_groups]
    state.pop("base_param_settings", None)
    try:
        wrapper.load_state_dict(state)
    except (ValueError, KeyError):
        raise InputError(
            f"{name} was trained with other optimizers than the config has. Resume with the copy "
            "of its config in the work folder, or start a new run from these weights with "
            f"--cfg-options load_from={name}"
        ) from None
    stored = [dict(group) for group in wrapper.optimizer.param_groups]
    for group, configured in zip(wrapper.optimizer.param_groups, settings, strict=True):
        group.update(configured)
    return stored


def _resume_schedule(runner: Runner, checkpoint: dict, stored: list[dict]) -> None:
    """Bring the rates to the checkpoint's step, on the config's schedule."""
    schedulers: Any = runner.param_schedulers or []
    wrapper: Any = runner.optim_wrapper
    if any(scheduler.by_epoch for scheduler in schedulers):
        # Such a schedule may depend on validation figures, so the Runner loads its state.
        for group, old in zip(wrapper.optimizer.param_groups, stored, strict=True):
            group["lr"] = old["lr"] * group["initial_lr"] / (_base_rates([old])[0] or 1)
        return
    checkpoint.pop("param_schedulers", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `scheduler.step")
        for _ in range(checkpoint["meta"]["iter"]):
            for scheduler in schedulers:
                scheduler.step()


@HOOKS.register_module()
class TrainingStateHook(Hook):
    """Decides what a checkpoint holds and how a run resumes, whichever hook writes the file.

    Weights and optimizer moments come from the checkpoint. Rates and schedules come from the
    config and the step, so a changed rate or ``max_iters`` takes effect.
    """

    priority = "VERY_LOW"  # after EMAHook has put the raw weights back

    def before_train(self, runner: Runner) -> None:
        check_work_folder(Path(runner.work_dir))

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        take_over(runner)
        # The log history is made of pickled objects, which safe loading refuses.
        checkpoint["message_hub"] = {"log_scalars": {}, "runtime_info": {}, "resumed_keys": {}}
        checkpoint["meta"][CARD_KEY] = msgspec.to_builtins(card_of(runner))

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        meta = checkpoint.get("meta", {})
        card = msgspec.convert(migrate_card(meta.get(CARD_KEY, {"model": {}})), ModelCard)
        remember_start(runner, card)
        if not runner.cfg.get("resume"):
            return
        name = str(runner.cfg.get("load_from") or "The checkpoint").removeprefix(SAFE_SCHEME)
        if "optimizer" not in checkpoint:
            raise InputError(f"{name} has no training state. Start from it with load_from instead.")
        check_fit(detector_of(runner), checkpoint["state_dict"], name)
        _require_same_data(runner, meta, card, name)

        wrapper: Any = runner.optim_wrapper
        stored = _load_optimizer(runner, checkpoint.pop("optimizer"), name)
        old, new = _base_rates(stored), _base_rates(wrapper.optimizer.param_groups)
        if meta["iter"] > runner.max_iters or (meta["iter"] == runner.max_iters and old != new):
            raise InputError(
                f"{name} has done {meta['iter']:,} steps, so none is left for these settings. "
                "Raise train_cfg.max_iters to train on."
            )
        if changes := dict.fromkeys(
            f"{a:g} to {b:g}" for a, b in zip(old, new, strict=True) if a != b
        ):
            runner.logger.warning(f"The learning rate changes from {', and from '.join(changes)}.")
        _resume_schedule(runner, checkpoint, stored)
