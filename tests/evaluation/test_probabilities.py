from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from dbnet_mm.evaluation.calibration import Calibration, for_probabilities
from dbnet_mm.evaluation.classes import ClassResult, ClassScores
from dbnet_mm.evaluation.probabilities import fit_lines, rescaled


def boxes(count, slope, offset):
    """Boxes whose true chance is that line through their logits."""
    rng = np.random.default_rng(count)
    logits = rng.uniform(-3, 5, count)
    return ClassResult(
        None, count, expit(logits), rng.random(count) < expit(slope * logits + offset)
    )


def scores_of(**classes):
    return ClassScores(1, classes, 0, 0)


def test_each_class_gets_its_line_and_one_without_boxes_the_common_one():
    scores = scores_of(bold=boxes(9000, 0.5, -2), shy=boxes(8000, 1.5, 1), other=boxes(50, 1, 9))
    lines = fit_lines(scores, ["bold", "shy", "unseen"])
    assert lines["bold"] == pytest.approx((0.5, -2), abs=0.1)
    assert lines["shy"] == pytest.approx((1.5, 1), abs=0.1)
    slope, offset = lines["unseen"]
    assert 0.7 < slope < 1.1 and -0.8 < offset < 0


def test_one_lucky_box_moves_its_class_little():
    lucky = ClassResult(None, 1, np.array([0.1]), np.array([True]))
    lines = fit_lines(scores_of(common=boxes(2000, 1, 0), rare=lucky), ["common", "rare"])
    assert 0.2 < lines["rare"][1] < 1.2


def test_no_boxes_change_nothing():
    assert fit_lines(scores_of(), ["cell"])["cell"] == (1, 0)


def test_rescaled_scores():
    result = ClassResult(None, 2, np.array([0.75, 0.5, 1]), np.ones(3, bool))
    new = rescaled(scores_of(a=result, b=result), {"a": (2, np.log(1 / 9))})
    assert new.classes["a"].scores == pytest.approx([0.5, 0.1, 1])  # odds 3 x 3 / 9, and 1 / 9
    assert new.classes["b"] is result


def test_the_threshold_of_probabilities_is_at_most_half_of_f1():
    common = ClassResult(None, 3, np.array([0.9, 0.9, 0.9, 0.7, 0.6]), np.arange(5) < 3)
    rare = ClassResult(None, 2, np.array([0.4, 0.3]), np.array([True, False]))
    best = Calibration(0.9, "best F1", 1, 0.6, 3, 0, 5, 2, 0)  # F1 is 6 / 8
    scores = scores_of(common=common, rare=rare)
    lowered = Calibration(0.375, "best expected F1", 4 / 6, 0.8, 4, 2, 5, 2, 0)
    assert for_probabilities(best, scores) == lowered
    assert for_probabilities(low := replace(best, threshold=0.2), scores) == low
