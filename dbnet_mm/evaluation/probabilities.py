"""Turning each class's scores into the chance that a box is true.

This is Platt's scaling: a line through the logits, fitted on held-out boxes. Each class has its own
line, which keeps near the common one unless the class has enough boxes to show otherwise.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logit

from dbnet_mm.evaluation.classes import ClassScores

_LEAST_SCORE = 0.02  # the countless boxes below it would decide the line
_ROUNDING = 5e-7  # of the metric's scores
# The spreads expected of log(slope) and of the offset: for the common line, and a class's from it.
_COMMON_SPREADS, _CLASS_SPREADS = (0.5, 1.5), (0.2, 0.8)

# By class, (slope, offset): the new logit is slope x the old one + offset.
Lines = dict[str, tuple[float, float]]


def _logits(scores: np.ndarray) -> np.ndarray:
    return logit(scores.astype(float).clip(_ROUNDING, 1 - _ROUNDING))


def rescaled(scores: ClassScores, lines: Lines) -> ClassScores:
    """What the model would score with these lines. No class's order changes."""
    classes = dict(scores.classes)
    for name in lines.keys() & classes.keys():
        slope, offset = lines[name]
        values = expit(slope * _logits(classes[name].scores) + offset)
        classes[name] = classes[name]._replace(scores=values)
    return replace(scores, classes=classes)


def fit_lines(scores: ClassScores, names: list[str]) -> Lines:
    """The likeliest lines for the classes ``names``. With no boxes, they change nothing."""
    logits, is_true, rows = [np.zeros(0)], [np.zeros(0, bool)], [np.zeros(0, int)]
    for row, name in enumerate(names, 1):  # row 0 is the common line
        if result := scores.classes.get(name):
            counted = result.scores >= _LEAST_SCORE
            logits.append(_logits(result.scores[counted]))
            is_true.append(result.is_true[counted])
            rows.append(np.full(counted.sum(), row))
    x, y, row_of = map(np.concatenate, (logits, is_true, rows))
    spreads = np.array([_COMMON_SPREADS, *[_CLASS_SPREADS] * len(names)])

    def lines(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's slope and offset, from how many spreads each is from the expected."""
        values = draws.reshape(-1, 2) * spreads
        values[1:] += values[0]
        return np.exp(values[:, 0]), values[:, 1]

    def cost_and_gradient(draws: np.ndarray) -> tuple[float, np.ndarray]:
        slopes, offsets = lines(draws)
        scaled = slopes[row_of] * x
        new = scaled + offsets[row_of]
        errors = expit(new) - y
        pulls = np.stack([np.bincount(row_of, errors * d, len(spreads)) for d in (scaled, 1)], 1)
        pulls[0] = pulls.sum(0)
        cost = (np.logaddexp(0, new) - y * new).sum() + draws @ draws / 2
        return cost, (pulls * spreads).ravel() + draws

    best = minimize(cost_and_gradient, np.zeros(spreads.size), jac=True, method="L-BFGS-B")
    slopes, offsets = (column[1:].tolist() for column in lines(best.x))
    return dict(zip(names, zip(slopes, offsets, strict=True), strict=True))
