import numpy as np
import pytest

from dbnet_mm.evaluation.calibration import calibrate_scores
from dbnet_mm.evaluation.classes import ClassResult, ClassScores
from dbnet_mm.evaluation.matching import Matches
from dbnet_mm.evaluation.scoring import Curve, Scores
from dbnet_mm.utils.errors import InputError


def scores_with(values, detected, truths, absent=5):
    scores = Scores(curves={(2, 0.5): Curve(np.array(values), np.array(detected), truths)})
    scores.detection["level_2"] = {"num_queries": 9, "num_absent_queries": absent}
    return scores


def test_calibration_by_hand():
    scores = scores_with([0.9, 0.8, 0.5, 0.2], [2, 3, 4, 20], truths=4)
    best = calibrate_scores(scores)
    assert (best.precision, best.recall, best.true_boxes, best.false_boxes) == (0.75, 0.75, 3, 1)
    assert best.threshold == pytest.approx(0.5, abs=1e-6)
    assert calibrate_scores(scores, 0.2).threshold == pytest.approx(0.2, abs=1e-6)
    with pytest.raises(InputError, match="90% cannot be reached.*75.0%"):
        calibrate_scores(scores, 0.9)


def test_a_threshold_never_rests_on_one_true_box():
    best = calibrate_scores(scores_with([0.9, 0.3, 0.2, 0.1], [1, 30, 31, 90], truths=4))
    assert (best.true_boxes, best.false_boxes) == (3, 28)
    with pytest.raises(InputError, match="at least 3 true boxes.* found 1 of the 4"):
        calibrate_scores(scores_with([0.9], [1], truths=4))


def test_one_class_without_absent_queries_gets_a_threshold_and_advice():
    best = calibrate_scores(scores_with([0.9, 0.8, 0.7], [1, 2, 3], truths=3, absent=0))
    assert best.threshold == pytest.approx(0.7, abs=1e-6) and "Add photos without" in str(best)


def test_saturated_scores_give_a_threshold_below_1_with_its_true_counts():
    """Three true boxes at 1, two false ones next to 1, and one of a query of another level."""
    image = Matches(
        order=0,
        phrase_ids=np.array([1, 2]),
        levels=np.array([1, 2], np.uint8),
        positives=np.array([3, 0], np.int32),
        lengths=np.array([6, 1], np.int32),
        scores=np.array([1, 1, 1, 0.99999, 0.99995, 0.5, 1], np.float32),
        hits=np.arange(3),
        hit_flags=np.ones((3, 3), bool),
        top_ious=np.ones((1, 10)),
    )
    scores = Scores()
    scores.add_level([image], 0)
    best = calibrate_scores(scores)
    assert str(best).startswith("Threshold 0.9999 ")
    assert (best.true_boxes, best.false_boxes) == (3, 2)


@pytest.mark.parametrize("seed", range(5))
def test_the_counts_for_classes_are_what_the_threshold_admits(seed):
    rng = np.random.default_rng(seed)
    values = rng.integers(1, 21, 200) / 20  # with many ties, and some at 1
    is_true = rng.random(200) < values**2
    halves = {k: ClassResult(None, 50, values[k::2], is_true[k::2]) for k in (0, 1)}
    best = calibrate_scores(Scores(coco=ClassScores(10, halves, 20, 4)))
    passing = is_true[values >= best.threshold]
    assert (best.true_boxes, best.false_boxes) == (passing.sum(), (~passing).sum())
    f1 = [2 * is_true[values >= t].sum() / ((values >= t).sum() + 100) for t in values]
    assert 2 * best.true_boxes / (len(passing) + 100) == pytest.approx(max(f1))
