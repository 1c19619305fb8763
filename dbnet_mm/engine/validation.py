"""Writing the model folder, with a threshold from the validation data."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from mmdet.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from dbnet_mm.engine.checkpoints import card_of, require_finite
from dbnet_mm.engine.loop import detector_of
from dbnet_mm.evaluation.calibration import calibrate_scores
from dbnet_mm.evaluation.metric import PhraseMetric
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import headline
from dbnet_mm.storage.model_folder import save_model
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json, restore_folder, write_json
from dbnet_mm.visualization.plots import save_calibration_plot

MODEL_FOLDER = "model"
HISTORY_FILE = "validation.json"
PLOT_FILE = "calibration.png"


def scores_of(loop: Any) -> Scores:
    """What a validation or test loop measured last."""
    return next(m.scores for m in loop.evaluator.metrics if isinstance(m, PhraseMetric))


def _figures(scores: Scores) -> dict[str, float]:
    flat, level = headline(scores), scores.levels[-1]
    return {k: flat[k] for k in ("recall@0.5", f"level{level}_mAP@0.5", f"level{level}_gAP@0.5")}


@HOOKS.register_module()
class ModelFolderHook(Hook):
    """Writes ``WORK_DIR/model``.

    Args:
        keep_best: validate the starting model too, and keep the model with the best mean of
            recall, mAP and gAP. Otherwise keep the last.
        precision: calibrate the threshold for this precision, not for the best F1.
    """

    priority = "LOWEST"

    def __init__(self, keep_best: bool = False, precision: float | None = None) -> None:
        self.keep_best, self.precision = keep_best, precision
        self._history: dict[str, Any] | None = None  # set only while training

    def before_train(self, runner: Runner) -> None:
        path = Path(runner.work_dir) / HISTORY_FILE
        fresh: dict[str, Any] = {"figures": {}, "kept": None, "threshold": None}
        self._history = read_json(path) if runner.iter and path.is_file() else fresh
        if runner.rank == 0:
            restore_folder(path.with_name(MODEL_FOLDER))
        if self.keep_best and runner.iter == 0 and runner.val_loop is not None:
            runner.val_loop.run()

    @master_only
    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        if (history := self._history) is None:
            return
        scores, step = scores_of(runner.val_loop), str(runner.iter)
        figures = _figures(scores)
        if self.keep_best:
            kept = history["figures"].get(history["kept"])
            keep = kept is None or fmean(figures.values()) > fmean(kept.values())
        else:
            keep = runner.iter == runner.max_iters
        history["figures"][step] = figures
        if keep:
            history.update(kept=step, threshold=self._save(runner, scores))
        write_json(Path(runner.work_dir) / HISTORY_FILE, history)

    def _save(self, runner: Runner, scores: Scores | None) -> str:
        """Returns what there is to say about the threshold."""
        require_finite(runner)
        card, note = card_of(runner), "No threshold was stored: there was no validation."
        if scores is not None:
            try:
                calibration = calibrate_scores(scores, self.precision)
            except InputError as error:
                note = f"No threshold was stored. {error}"
            else:
                card.threshold, card.calibration = calibration.threshold, asdict(calibration)
                save_calibration_plot(scores, calibration, Path(runner.work_dir) / PLOT_FILE)
                note = str(calibration)
        save_model(Path(runner.work_dir) / MODEL_FOLDER, detector_of(runner), card)
        return note

    @master_only
    def after_train(self, runner: Runner) -> None:
        history, self._history = self._history or {}, None
        if history["kept"] is None or not (self.keep_best or history["kept"] == str(runner.iter)):
            history.update(kept=str(runner.iter), threshold=self._save(runner, None))
        lines = []
        for title, step in (("Before training", "0"), ("Kept model", history["kept"])):
            if figures := history["figures"].get(step):
                shown = ", ".join(f"{name} {value:.1%}" for name, value in figures.items())
                lines.append(f"{title} (iteration {step}): {shown}")
        lines += [history["threshold"], f"The model is in {Path(runner.work_dir) / MODEL_FOLDER}"]
        runner.logger.info("\n" + "\n".join(lines))
