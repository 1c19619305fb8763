"""Precision-recall, top-k recall and calibration plots."""

import io
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from dbnet_mm.evaluation.calibration import IOU, Calibration, calibration_curve
from dbnet_mm.evaluation.matching import DETECTION_IOUS
from dbnet_mm.evaluation.scoring import LOCALIZATION_IOUS, Scores
from dbnet_mm.visualization.drawing import save_picture


def _finish(axes: Axes, title: str, x: str, y: str) -> None:
    axes.set(title=title, xlabel=x, ylabel=y, ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    axes.legend()


def _save(figure: Figure, path: Path) -> None:
    rendered = io.BytesIO()
    figure.savefig(rendered, format="png", dpi=110)
    save_picture(Image.open(rendered).convert("RGB"), path)


def save_plots(scores: Scores, folder: Path) -> None:
    """Write ``precision_recall.png`` and, with level 0, ``top_k_recall.png``."""
    figure = Figure((12, 4), layout="constrained")
    for axes, iou in zip(figure.subplots(1, len(DETECTION_IOUS)), DETECTION_IOUS, strict=True):
        for level in scores.levels:
            curve = scores.curves[level, iou]
            envelope = np.maximum.accumulate(curve.precision[::-1])[::-1]
            axes.plot(curve.recall, envelope, label=f"level {level}")
        axes.set_xlim(0, 1)
        _finish(axes, f"All phrases, IoU {iou}", "Recall", "Precision")
    _save(figure, folder / "precision_recall.png")

    if figures := scores.localization:
        figure = Figure((5, 4), layout="constrained")
        axes = figure.subplots()
        for iou in DETECTION_IOUS:
            recall = figures["recall"][LOCALIZATION_IOUS.index(iou)]
            axes.plot(figures["ranks"], recall, marker="o", label=f"IoU {iou}")
        _finish(axes, "Localization", "Boxes per query", "Recall")
        _save(figure, folder / "top_k_recall.png")


def save_calibration_plot(scores: Scores, calibration: Calibration, path: Path) -> None:
    curve = calibration_curve(scores)
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(curve.scores, curve.precision, label="precision")
    axes.plot(curve.scores, curve.recall, label="recall")
    label = f"{calibration.threshold:.3g} ({calibration.goal})"
    axes.axvline(calibration.threshold, color="black", linestyle="--", label=label)
    _finish(axes, f"The photos that chose it, IoU {IOU}", "Threshold", "")
    _save(figure, path)
