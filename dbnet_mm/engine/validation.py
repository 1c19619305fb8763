"""Choosing the model to keep, and writing its folder with a threshold."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import torch
from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import Runner

from dbnet_mm.engine.checkpoints import require_finite
from dbnet_mm.engine.judging import Judge, Verdict
from dbnet_mm.engine.levelling import levelled
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.engine.provenance import card_of, published_card, starting_threshold
from dbnet_mm.engine.work_folder import (
    HISTORY_FILE,
    MODEL_FOLDER,
    PLOT_FILE,
    continues_here,
    set_aside,
    take_over,
)
from dbnet_mm.evaluation.calibration import Calibration
from dbnet_mm.evaluation.metric import PhraseMetric
from dbnet_mm.evaluation.probabilities import Lines
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import format_classes
from dbnet_mm.models import DBNetDetector
from dbnet_mm.storage.model_folder import CARD_FILE, ModelCard, open_model, save_model
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json, write_json
from dbnet_mm.visualization.plots import save_calibration_plot

# The starting model waits here until the run has taken the work folder over.
_WAITING_ROOM = ".draft-start"
# So few training photos may be overfitted long before the first regular validation.
_FEW_PHOTOS, _EARLY_STEPS = 200, (25, 50, 100, 200)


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


def _validated_model(runner: Runner) -> DBNetDetector:
    """The weights that validation sees: ``EMAHook``'s average, if there is one."""
    averages = (hook.ema_model.module for hook in runner.hooks if isinstance(hook, EMAHook))
    return next(averages, detector_of(runner))


def _take_over(runner: Runner) -> None:
    """Take the work folder over, and move the starting model in if it is waiting."""
    take_over(runner)
    folder = Path(runner.work_dir)
    if (room := folder / _WAITING_ROOM).is_dir():
        for path in room.iterdir():
            if not (folder / path.name).is_file():  # a picture of the user's stays
                path.rename(folder / path.name)
        shutil.rmtree(room)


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
    """Writes ``WORK_DIR/model``. Every rank takes part in judging, and rank 0 writes.

    Args:
        keep_best: judge the starting model too, and keep the model with the best COCO AP or, for
            phrases, the best mean of recall, mAP and gAP. Otherwise keep the last.
        target_precision: calibrate the threshold for this precision, not for the best F1.
        nms_iou: the NMS of the stored model and its threshold; by default ``model.test_cfg``'s.
    """

    priority = "LOWEST"

    def __init__(
        self,
        keep_best: bool = False,
        target_precision: float | None = None,
        nms_iou: float | None = None,
    ) -> None:
        self.keep_best, self.target_precision, self.nms_iou = keep_best, target_precision, nms_iou
        self._is_training = False

    def before_train(self, runner: Runner) -> None:
        self._history, self._is_training = _history_so_far(runner), True
        self._latest: tuple[int, Verdict] | None = None  # with its step
        self._start = starting_threshold(runner)
        detector, model = detector_of(runner), _validated_model(runner)
        nms_iou = detector.test_cfg["nms_iou"] if self.nms_iou is None else self.nms_iou
        detector.detect_nms_iou = model.detect_nms_iou = nms_iou
        is_fine_tuning = self._start is not None or runner.cfg.model.head.get("residual", False)
        self._judge = Judge(runner, nms_iou, self.keep_best or is_fine_tuning)
        if runner.rank == 0:  # a killed run may have left its own
            shutil.rmtree(Path(runner.work_dir) / _WAITING_ROOM, ignore_errors=True)
        if self.keep_best and runner.iter == 0:
            if model is not detector:  # EMAHook made its copy before the starting weights were set
                model.load_state_dict(detector.state_dict())
            if runner.val_loop is not None:
                runner.val_loop.run()
            self._consider(runner)

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        dataset: Any = runner.train_dataloader.dataset
        is_early = len(dataset) <= _FEW_PHOTOS and runner.iter in _EARLY_STEPS
        is_regular = runner.val_loop is None and runner.iter % runner.val_interval == 0
        if self.keep_best and (is_early or is_regular):
            with torch.random.fork_rng(devices=[]):  # this step is seeded already
                self._consider(runner)

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if self._is_training:
            self._consider(runner, scores_of(runner.val_loop))

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._is_training:
            self._publish(runner)

    def after_train(self, runner: Runner) -> None:
        history, self._is_training = self._history, False
        if self.keep_best:
            self._consider(runner)
        if history.kept is None or not (self.keep_best or history.kept == str(runner.iter)):
            self._keep(runner, self._verdict(runner))
        if runner.rank == 0:
            runner.logger.info(self._summary(Path(runner.work_dir) / MODEL_FOLDER))

    def _verdict(self, runner: Runner, validation: Scores | None = None) -> Verdict:
        """On the present weights. It is worked out once a step."""
        if self._latest is None or self._latest[0] != runner.iter:
            self._latest = runner.iter, self._judge.verdict(_validated_model(runner), validation)
            if figures := self._latest[1].figures:
                self._history.figures[str(runner.iter)] = figures
        return self._latest[1]

    def _consider(self, runner: Runner, validation: Scores | None = None) -> None:
        """Record the present model's figures and, under ``keep_best``, keep it if it is better."""
        history = self._history
        if str(runner.iter) in (history.kept, *history.figures):  # a resumed run meets it again
            return
        verdict = self._verdict(runner, validation)
        if self.keep_best:
            kept = history.figures.get(history.kept or "")
            advantage = 1.0 if kept is None else self._judge.advantage(verdict.figures, kept)
            # On a tie, training wins over no training, and less training over more.
            if advantage > 0 or (advantage == 0 and history.kept == "0"):
                self._keep(runner, verdict)
        if runner.iter:
            self._publish(runner)

    def _calibrate(self, runner: Runner, verdict: Verdict) -> tuple[Calibration | None, Any, str]:
        """The calibration, the scores behind it, and what to say. The best F1 is the fallback."""
        note = ""
        for goal in dict.fromkeys([self.target_precision, None]):
            try:
                calibration, scores = self._judge.calibrate(_validated_model(runner), verdict, goal)
            except InputError as error:
                note = str(error)
            else:
                return calibration, scores, f"{note} {calibration}".strip()
        return None, None, f"No threshold was stored, so detection cuts at 0.5. {note}"

    def _keep(self, runner: Runner, verdict: Verdict) -> None:
        """Make the present model the run's result, with its threshold."""
        history, start, model = self._history, self._start, _validated_model(runner)
        require_finite(model)
        lines: Lines = {}
        if runner.iter and model.taught:
            verdict, lines = verdict.as_probabilities(model.taught.names)
        card, plot = card_of(runner, trained=runner.iter > 0), None
        card.nms_iou = self._judge.nms_iou
        if runner.iter == 0 and start and self.target_precision is None:
            card.threshold, card.calibration = start.threshold, start.calibration
            card.nms_iou = start.nms_iou
            note = f"It keeps its own threshold, {start.threshold:.4g}."
        else:
            calibration, scores, note = self._calibrate(runner, verdict)
            if calibration:
                card.threshold, card.calibration = calibration.threshold, asdict(calibration)
                plot = scores, calibration
            elif self.keep_best and history.stored_threshold is not None:
                return  # without a threshold it would find less than the model that is kept
        if verdict.held_out and verdict.held_out.coco:
            text = format_classes(verdict.held_out.coco, card.detect_threshold)
            history.classes[str(runner.iter)] = text
        self._write(runner, card, lines, plot)
        history.kept, history.threshold = str(runner.iter), note
        history.stored_threshold = card.threshold
        if runner.iter:
            self._publish(runner)

    @master_only
    def _write(
        self,
        runner: Runner,
        card: ModelCard,
        lines: Lines,
        plot: tuple[Scores, Calibration] | None,
    ) -> None:
        folder = Path(runner.work_dir)
        if runner.iter == 0:
            folder /= _WAITING_ROOM
        else:
            _take_over(runner)
        if (folder / MODEL_FOLDER / CARD_FILE).is_file():
            threshold = open_model(folder / MODEL_FOLDER).card.threshold
            if threshold != self._history.stored_threshold:  # the user has calibrated it
                set_aside(runner, [folder / MODEL_FOLDER])
        model = _validated_model(runner)
        published = published_card(runner) if runner.iter else None
        before = published.threshold if published else None
        with levelled(model, self._judge, lines, card.threshold, before):
            save_model(folder / MODEL_FOLDER, model, card)
        if plot:
            save_calibration_plot(*plot, folder / PLOT_FILE)

    @master_only
    def _publish(self, runner: Runner) -> None:
        _take_over(runner)
        write_json(Path(runner.work_dir) / HISTORY_FILE, msgspec.to_builtins(self._history))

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
        if history.kept == "0":
            lines.append("Training did not improve on the starting model, so that one is kept.")
        lines += filter(None, [history.threshold, self._judge.caveat])
        return "\n".join([*lines, f"The model is in {folder}"])
