"""Choosing one score threshold for all phrases."""

from dataclasses import dataclass

import numpy as np

from dbnet_mm.evaluation.scoring import Curve, Scores
from dbnet_mm.utils.errors import InputError

IOU = 0.5
_MIN_TRUE_BOXES = 10  # fewer say nothing about precision, unless the data has few truths


@dataclass(frozen=True)
class Calibration:
    """A threshold, and what it gave on the validation data."""

    threshold: float
    goal: str
    precision: float
    recall: float
    true_boxes: int
    false_boxes: int
    truths: int
    queries: int
    absent_queries: int

    def __str__(self) -> str:
        return (
            f"Threshold {self.threshold:.4g} ({self.goal}): precision {self.precision:.1%}, recall "
            f"{self.recall:.1%} at IoU {IOU}. That is {self.true_boxes:,} true and "
            f"{self.false_boxes:,} false boxes for {self.truths:,} truths, over {self.queries:,} "
            f"queries, of which {self.absent_queries:,} ask for something absent."
        )


def calibration_curve(scores: Scores) -> Curve:
    return scores.curves[scores.levels[-1], IOU]


def _point_for(curve: Curve, precision: float) -> int:
    needed = min(_MIN_TRUE_BOXES, max(curve.truths // 4, 1), len(curve.scores))
    supported = curve.precision[needed - 1 :]
    if supported.max() < precision:
        raise InputError(
            f"A precision of {precision:.0%} cannot be reached on this data: the highest, with at "
            f"least {needed} true boxes, is {supported.max():.1%}. Ask for less, or fine-tune."
        )
    return needed - 1 + int(np.flatnonzero(supported >= precision)[-1])


def calibrate_scores(scores: Scores, precision: float | None = None) -> Calibration:
    """The lowest threshold that gives ``precision`` or, without one, the best F1."""
    curve, figures = calibration_curve(scores), scores.detection[f"level_{scores.levels[-1]}"]
    if not figures["num_absent_queries"]:
        raise InputError(
            "No query asks for something absent, so no threshold can be measured. Use level 2, "
            "and validation images that do not all show the same things."
        )
    if not len(curve.scores):
        raise InputError("The model found nothing correctly, so no threshold can be measured.")
    if precision is None:
        point = int(np.argmax(curve.precision * curve.recall / (curve.precision + curve.recall)))
    else:
        point = _point_for(curve, precision)
    return Calibration(
        # The metric's scores are rounded to six decimals; this admits all that round to that one.
        threshold=max(round(float(curve.scores[point]) - 5e-7, 7), 0.0),
        goal="best F1" if precision is None else f"precision {precision:.0%}",
        precision=float(curve.precision[point]),
        recall=float(curve.recall[point]),
        true_boxes=point + 1,
        false_boxes=int(curve.detected[point]) - point - 1,
        truths=curve.truths,
        queries=figures["num_queries"],
        absent_queries=figures["num_absent_queries"],
    )
