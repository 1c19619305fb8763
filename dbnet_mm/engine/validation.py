"""Writing the model folder, with a threshold from the validation data."""

import shutil
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import Runner

from dbnet_mm.engine.checkpoints import require_finite
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.engine.provenance import card_of
from dbnet_mm.engine.work_folder import (
    HISTORY_FILE,
    MODEL_FOLDER,
    PLOT_FILE,
    continues_here,
    set_aside,
    take_over,
)
from dbnet_mm.evaluation.calibration import calibrate_scores
from dbnet_mm.evaluation.metric import PhraseMetric
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import format_classes, headline
from dbnet_mm.models import DBNetDetector
from dbnet_mm.storage.model_folder import CARD_FILE, open_model, save_model
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json, write_json
from dbnet_mm.visualization.plots import save_calibration_plot

# The starting model waits here until the run has taken the work folder over.
_WAITING_ROOM = ".draft-start"


class History(msgspec.Struct):
    """The content of ``validation.json``."""

    figures: dict[str, dict[str, float]] = {}  # by step
    kept: str | None = None  # the step of the model in the folder
    threshold: str | None = None  # what there is to say about it
    stored_threshold: float | None = None  # tells whether the user has calibrated since
    classes: dict[str, str] = {}  # by step: COCO's figures as text, for data with classes
    data: str | None = None  # the digest of the validation annotations


def metric_of(loop: Any) -> PhraseMetric:
    return next(m for m in loop.evaluator.metrics if isinstance(m, PhraseMetric))


def scores_of(loop: Any) -> Scores:
    """What a validation or test loop measured last."""
    return metric_of(loop).scores


def _figures(scores: Scores) -> dict[str, float]:
    flat, level = headline(scores), scores.levels[-1]
    return {k: flat[k] for k in ("recall@0.5", f"level{level}_mAP@0.5", f"level{level}_gAP@0.5")}


def _validated_model(runner: Runner) -> DBNetDetector:
    """The weights that validation sees: ``EMAHook``'s average, if there is one."""
    averages = (hook.ema_model.module for hook in runner.hooks if isinstance(hook, EMAHook))
    return next(averages, detector_of(runner))


def _history_so_far(runner: Runner) -> History:
    folder = Path(runner.work_dir)
    data = runner.val_loop and runner.val_loop.dataloader.dataset.metainfo["digest"]
    if not continues_here(runner):
        return History(data=data)
    if not (folder / HISTORY_FILE).is_file():  # format 1 wrote none for a run without validation
        is_finished = runner.iter == runner.max_iters and (folder / MODEL_FOLDER).is_dir()
        return History(kept=str(runner.iter) if is_finished else None, data=data)
    history = read_json(folder / HISTORY_FILE, History)
    if history.data not in (None, data):
        raise InputError(
            f"The run in {folder} was validated on other data, so its figures cannot be compared. "
            "Resume with the same validation data."
        )
    return history


@HOOKS.register_module()
class ModelFolderHook(Hook):
    """Writes ``WORK_DIR/model``.

    Args:
        keep_best: validate the starting model too, and keep the model with the best mean of
            recall, mAP and gAP; of equals, the later. Otherwise keep the last.
        target_precision: calibrate the threshold for this precision, not for the best F1.
    """

    priority = "LOWEST"

    def __init__(self, keep_best: bool = False, target_precision: float | None = None) -> None:
        self.keep_best, self.target_precision = keep_best, target_precision
        self._history = History()
        self._is_training = False

    def before_train(self, runner: Runner) -> None:
        self._history, self._is_training = _history_so_far(runner), True
        if runner.rank == 0:  # a killed run may have left its own
            shutil.rmtree(Path(runner.work_dir) / _WAITING_ROOM, ignore_errors=True)
        if self.keep_best and runner.iter == 0 and runner.val_loop is not None:
            # EMAHook made its copy before the starting weights were set.
            if (average := _validated_model(runner)) is not detector_of(runner):
                average.load_state_dict(detector_of(runner).state_dict())
            runner.val_loop.run()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._is_training:
            self._publish(runner)

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        history, step = self._history, str(runner.iter)
        if not self._is_training or step in history.figures:  # a resumed run repeats the last
            return
        scores = scores_of(runner.val_loop)
        figures = history.figures[step] = _figures(scores)
        best = history.figures.get(history.kept or "")
        if self.keep_best and (best is None or fmean(figures.values()) >= fmean(best.values())):
            self._keep(runner, scores)
        elif runner.iter:
            self._publish(runner)

    @master_only
    def after_train(self, runner: Runner) -> None:
        history, step, self._is_training = self._history, str(runner.iter), False
        was_chosen = self.keep_best and history.kept in history.figures
        if history.kept != step and not was_chosen:
            was_validated = step in history.figures
            self._keep(runner, scores_of(runner.val_loop) if was_validated else None)
        runner.logger.info(self._summary(Path(runner.work_dir) / MODEL_FOLDER))

    def _publish(self, runner: Runner) -> None:
        """Take the work folder over, and bring its files up to date."""
        take_over(runner)
        folder = Path(runner.work_dir)
        if (room := folder / _WAITING_ROOM).is_dir():
            for path in room.iterdir():
                if not (folder / path.name).is_file():  # a picture of the user's stays
                    path.rename(folder / path.name)
            shutil.rmtree(room)
        write_json(folder / HISTORY_FILE, msgspec.to_builtins(self._history))

    def _keep(self, runner: Runner, scores: Scores | None) -> None:
        """Write the present model, with its threshold."""
        history, model, folder = self._history, _validated_model(runner), Path(runner.work_dir)
        require_finite(model)
        if runner.iter == 0:
            folder /= _WAITING_ROOM
        else:
            self._publish(runner)
        if (folder / MODEL_FOLDER / CARD_FILE).is_file():
            threshold = open_model(folder / MODEL_FOLDER).card.threshold
            if threshold != history.stored_threshold:  # the user has calibrated it
                set_aside(runner, [folder / MODEL_FOLDER])
        card = card_of(runner, trained=runner.iter > 0)
        note = "No threshold was stored: there was no validation."
        if scores is not None:
            try:
                calibration = calibrate_scores(scores, self.target_precision)
            except InputError as error:
                note = f"No threshold was stored. {error}"
            else:
                card.threshold, card.calibration = calibration.threshold, asdict(calibration)
                save_calibration_plot(scores, calibration, folder / PLOT_FILE)
                note = str(calibration)
        if scores is not None and scores.coco:
            history.classes[str(runner.iter)] = format_classes(scores.coco, card.detect_threshold)
        save_model(folder / MODEL_FOLDER, model, card)
        history.kept, history.threshold = str(runner.iter), note
        history.stored_threshold = card.threshold
        if runner.iter:
            self._publish(runner)

    def _summary(self, folder: Path) -> str:
        history, lines = self._history, [""]
        if kept := history.classes.get(history.kept or ""):
            lines += ["On the validation photos, which also chose the model and threshold:", kept]
            if history.kept != "0" and "0" in history.classes:
                lines.append(f"Before training: {history.classes['0'].splitlines()[0]}")
        for title, step in (("Before training", "0"), ("Kept model", history.kept)):
            if figures := history.figures.get(step or ""):
                shown = ", ".join(f"{name} {value:.1%}" for name, value in figures.items())
                lines.append(f"{title} (iteration {step}): {shown}")
        if history.threshold:
            lines.append(history.threshold)
        return "\n".join([*lines, f"The model is in {folder}"])
