"""Choosing one score threshold for all phrases."""

from dataclasses import dataclass, replace

import numpy as np

from dbnet_mm.evaluation.classes import ClassScores
from dbnet_mm.evaluation.scoring import HIGHEST_THRESHOLD, Curve, Scores
from dbnet_mm.utils.errors import InputError

IOU = 0.5
# A threshold admits a quarter of the truths, within these bounds. Fewer boxes are an accident.
_LEAST_TRUE_BOXES = 3, 10


@dataclass(frozen=True)
class Calibration:
    """A threshold, and what it gave on the photos that chose it."""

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
        text = (
            f"Threshold {self.threshold:.4g} ({self.goal}): precision {self.precision:.1%}, recall "
            f"{self.recall:.1%} at IoU {IOU}. That is {self.true_boxes:,} true and "
            f"{self.false_boxes:,} false boxes for {self.truths:,} truths, over {self.queries:,} "
            f"queries, of which {self.absent_queries:,} ask for something absent."
        )
        if not self.absent_queries:
            text += " Add photos without these things to measure false alarms on such photos too."
        return text


def calibration_curve(scores: Scores) -> Curve:
    """Of every class on every photo where the data has classes, else of the highest level."""
    if not scores.coco:
        return scores.curves[scores.levels[-1], IOU]
    classes = scores.coco.classes.values()
    values = np.concatenate([result.scores for result in classes])
    is_true = np.concatenate([result.is_true for result in classes])
    true_scores = np.sort(values[is_true])[::-1]
    detected = len(values) - np.searchsorted(np.sort(values), true_scores)
    truths, saturated = sum(r.truths for r in classes), int((values >= HIGHEST_THRESHOLD).sum())
    return Curve(true_scores, detected, truths, saturated)


def _query_counts(scores: Scores) -> tuple[int, int]:
    """How many queries lie behind the curve, and how many of them ask for something absent."""
    if scores.coco:
        return scores.coco.queries, scores.coco.absent_queries
    figures = scores.detection[f"level_{scores.levels[-1]}"]
    return figures["num_queries"], figures["num_absent_queries"]


def _candidates(curve: Curve) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The usable thresholds, falling, with the true boxes and all boxes that each admits."""
    # Scores next to 1 differ by rounding alone, so one threshold stands for them all.
    thresholds = np.minimum(curve.scores.astype(float), HIGHEST_THRESHOLD)
    detected = np.where(curve.scores >= HIGHEST_THRESHOLD, curve.saturated, curve.detected)
    true_boxes = np.arange(1, len(thresholds) + 1)
    is_last_of_equals = thresholds != np.append(thresholds[1:], -1)
    least = int(np.clip(curve.truths // 4, *_LEAST_TRUE_BOXES))
    usable = is_last_of_equals & (true_boxes >= least) & (thresholds > 0)
    if not usable.any():
        raise InputError(
            f"A threshold needs at least {least} true boxes, and the model found "
            f"{np.count_nonzero(thresholds):,} of the {curve.truths:,} that are annotated."
        )
    return thresholds[usable], true_boxes[usable], detected[usable]


def calibrate_scores(scores: Scores, target_precision: float | None = None) -> Calibration:
    """The lowest threshold that gives ``target_precision`` or, without one, the best F1."""
    curve = calibration_curve(scores)
    thresholds, true_boxes, detected = _candidates(curve)
    precision = true_boxes / detected
    if target_precision is None:
        point = int(np.argmax(true_boxes / (detected + curve.truths)))  # half of F1
    elif precision.max() >= target_precision:
        point = int(np.flatnonzero(precision >= target_precision)[-1])
    else:
        raise InputError(
            f"A precision of {target_precision:.0%} cannot be reached on this data: the highest, "
            f"with at least {true_boxes[0]} true boxes, is {precision.max():.1%}. Ask for less, "
            "or fine-tune."
        )
    queries, absent_queries = _query_counts(scores)
    return Calibration(
        # The metric's scores are rounded to six decimals; this admits all that round to that one.
        threshold=max(round(float(thresholds[point]) - 5e-7, 7), 0.0),
        goal="best F1" if target_precision is None else f"precision {target_precision:.0%}",
        precision=float(precision[point]),
        recall=float(true_boxes[point] / curve.truths),
        true_boxes=int(true_boxes[point]),
        false_boxes=int(detected[point] - true_boxes[point]),
        truths=curve.truths,
        queries=queries,
        absent_queries=absent_queries,
    )


def for_probabilities(best: Calibration, scores: ClassScores) -> Calibration:
    """The threshold of the ``best`` F1, or half of that F1 if that is lower.

    A box is expected to raise F1 if its chance is above half of F1. A higher threshold owes its
    lead to the luck of a few photos, and would lose the classes that are hardest to see.
    """
    threshold = round(best.true_boxes / (best.true_boxes + best.false_boxes + best.truths), 4)
    if threshold >= best.threshold:
        return best
    passing = np.concatenate([r.is_true[r.scores >= threshold] for r in scores.classes.values()])
    true_boxes = int(passing.sum())
    return replace(
        best,
        threshold=threshold,
        goal="best expected F1",
        precision=true_boxes / len(passing),
        recall=true_boxes / best.truths,
        true_boxes=true_boxes,
        false_boxes=len(passing) - true_boxes,
    )
