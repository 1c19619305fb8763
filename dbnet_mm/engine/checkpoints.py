"""Checkpoints that survive a kill, and that load without running code."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import msgspec
import torch
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import CheckpointLoader, Runner

from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.storage.model_folder import CARD_KEY, ModelCard, open_model
from dbnet_mm.utils.errors import InputError, TrainingDiverged
from dbnet_mm.utils.files import atomic_file
from dbnet_mm.utils.weights import check_fit, read_tensors

# As a prefix of load_from: read tensors and plain values only, from a file or a model folder.
SAFE_SCHEME = "safe://"
POINTER_FILE = "last_checkpoint"


@CheckpointLoader.register_scheme(SAFE_SCHEME)
def _load_safely(filename: str, map_location: Any = None) -> dict[str, Any]:
    path = Path(filename.removeprefix(SAFE_SCHEME))
    if not path.is_file():
        stored = open_model(path)
        if stored.weights_file is None:
            raise InputError(f"{path} is neither a checkpoint nor a model folder.")
        return {"state_dict": stored.weights()}
    checkpoint = read_tensors(path)
    checkpoint.get("meta", {}).pop("config", None)  # the Runner would execute it
    return checkpoint


def list_checkpoints(folder: Path) -> list[Path]:
    """Oldest first. Every file of this name is complete."""
    files = [file for file in folder.glob("iter_*.pth") if re.fullmatch(r"iter_\d+", file.stem)]
    return sorted(files, key=lambda file: int(file.stem.removeprefix("iter_")))


def data_marks(table: PhraseTable) -> list[str]:
    """One mark for the annotations, which survives a move, and one for their place, an edit."""
    place = hashlib.sha256(repr(table.info.source).encode()).hexdigest()[:32]
    return [table.info.digest, place]


def card_of(runner: Runner) -> ModelCard:
    dataset: Any = runner.train_dataloader.dataset
    config = json.loads(json.dumps(runner.cfg.model, default=lambda type: type.__name__))
    return ModelCard(config, trained_on=data_marks(dataset.table))


def require_finite(runner: Runner) -> None:
    for name, value in detector_of(runner).state_dict().items():
        if not torch.isfinite(value).all():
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
            require_finite(runner)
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

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        # The log history is made of pickled objects, which safe loading refuses.
        checkpoint["message_hub"] = {"log_scalars": {}, "runtime_info": {}, "resumed_keys": {}}
        checkpoint["meta"][CARD_KEY] = msgspec.to_builtins(card_of(runner))

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if not runner.cfg.get("resume"):
            return
        name = str(runner.cfg.get("load_from") or "The checkpoint").removeprefix(SAFE_SCHEME)
        if "optimizer" not in checkpoint:
            raise InputError(f"{name} has no training state. Start from it with load_from instead.")
        check_fit(detector_of(runner), checkpoint["state_dict"], name)
