"""Matching one image's detections with its annotations.

Q queries, N detected boxes, G annotated boxes ("truths"). IoU is float64, as in the official
evaluator: results at exactly a threshold depend on it.
"""

from typing import NamedTuple

import numpy as np

from dbnet_mm.data.tables.columns import Ragged, offsets_of, ranges
from dbnet_mm.data.tables.queries import ImageQueries, in_level

DETECTION_IOUS = (0.3, 0.5, 0.7)
MAX_RANK = 10
_DUPLICATE_IOU = 0.9
_CROWD_COVERAGE = 0.5


class Detections(NamedTuple):
    """The boxes of query q are rows ``offsets[q]:offsets[q + 1]``, best first."""

    offsets: np.ndarray  # (Q + 1,)
    boxes: np.ndarray  # (N, 4)
    scores: np.ndarray  # (N,) float32

    @classmethod
    def none(cls, queries: int) -> "Detections":
        return cls(np.zeros(queries + 1, np.int64), np.zeros((0, 4)), np.zeros(0, np.float32))


class Matches(NamedTuple):
    """What the figures need of one image: scores and flags, but no boxes."""

    order: int
    phrase_ids: np.ndarray  # (Q,)
    levels: np.ndarray  # (Q,) bits
    positives: np.ndarray  # (Q,) truths, after merging near-duplicates
    lengths: np.ndarray  # (Q,) boxes
    scores: np.ndarray  # (N,)
    hits: np.ndarray  # ascending indices of the boxes that are true at some threshold
    hit_flags: np.ndarray  # (hits, len(DETECTION_IOUS)) bool
    top_ious: np.ndarray  # (level-0 queries with truths, MAX_RANK)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _shared(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of corresponding boxes, with broadcasting. An empty box overlaps nothing."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    shared = _shared(a, b)
    return np.divide(
        shared, _area(a) + _area(b) - shared, out=np.zeros_like(shared), where=shared > 0
    )


class _Pairs:
    """Every box of a query that has truths, paired with each of those truths."""

    def __init__(self, detections: Detections, truths: Ragged) -> None:
        counts, lengths = np.diff(truths.offsets), np.diff(detections.offsets)
        queries = np.flatnonzero(counts)
        self.box = ranges(detections.offsets[queries], lengths[queries])
        self.query = np.repeat(queries, lengths[queries])
        self._counts = counts[self.query]
        self._starts = offsets_of(self._counts)[:-1]
        self._truth = ranges(truths.offsets[self.query], self._counts)
        boxes = detections.boxes[np.repeat(self.box, self._counts)]
        self._iou = iou(boxes, truths.values[self._truth])

    def best(self, alive: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each box's largest IoU with a living truth, and that truth: the earliest on a tie."""
        overlaps = np.where(alive[self._truth], self._iou, -1)
        best = np.maximum.reduceat(overlaps, self._starts)
        tied = np.where(overlaps == np.repeat(best, self._counts), self._truth, len(alive))
        return best, np.minimum.reduceat(tied, self._starts)


def _merge_duplicates(pairs: _Pairs, truths: Ragged) -> np.ndarray:
    """Which truths stay. Each box, in order, keeps its best truth and removes that one's twins."""
    counts = np.diff(truths.offsets)
    siblings = np.repeat(counts, counts)
    first = np.repeat(np.arange(len(truths.values)), siblings)
    second = ranges(np.repeat(truths.offsets[:-1], counts), siblings)
    twins = (first != second) & (iou(truths.values[first], truths.values[second]) > _DUPLICATE_IOU)
    first, second = first[twins], second[twins]
    alive = np.ones(len(truths.values), bool)
    while (living := alive[first] & alive[second]).any():
        picked = pairs.best(alive)[1]
        acting = np.flatnonzero(np.isin(picked, first[living]))
        if not len(acting):
            break
        earliest = acting[np.unique(pairs.query[acting], return_index=True)[1]]
        alive[second[np.isin(first, picked[earliest])]] = False
    return alive


def _true_boxes(overlap: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """(boxes, thresholds): a truth goes to the first box above the threshold that prefers it."""
    flags = np.zeros((len(overlap), len(DETECTION_IOUS)), bool)
    for column, threshold in enumerate(DETECTION_IOUS):
        above = np.flatnonzero(overlap > threshold)
        flags[above[np.unique(truth[above], return_index=True)[1]], column] = True
    return flags


def _by_query(queries: ImageQueries, rows: np.ndarray) -> Ragged:
    """The annotated boxes in ``rows`` whose phrase is asked, grouped by query."""
    rows = rows & np.isin(queries.box_phrase_ids, queries.phrase_ids)
    order = np.argsort(queries.phrase_ids)
    query = order[np.searchsorted(queries.phrase_ids, queries.box_phrase_ids[rows], sorter=order)]
    return Ragged.grouped(query, queries.boxes[rows], len(order))


def _in_crowds(detections: Detections, crowds: Ragged) -> np.ndarray:
    inside = np.zeros(len(detections.scores), bool)
    for query in np.flatnonzero(np.diff(crowds.offsets)).tolist():
        rows = slice(*detections.offsets[query : query + 2])
        boxes = detections.boxes[rows, None]
        inside[rows] = (_shared(boxes, crowds[query]) > _CROWD_COVERAGE * _area(boxes)).any(1)
    return inside


def match_image(queries: ImageQueries, detections: Detections) -> Matches:
    truths = _by_query(queries, ~queries.box_crowd)
    counts, lengths = np.diff(truths.offsets), np.diff(detections.offsets)
    pairs = _Pairs(detections, truths)

    overlap, truth = pairs.best(np.ones(len(truths.values), bool))
    rank = pairs.box - detections.offsets[pairs.query]
    top = rank < MAX_RANK
    top_ious = np.zeros((len(counts), MAX_RANK))
    top_ious[pairs.query[top], rank[top]] = overlap[top]

    alive = _merge_duplicates(pairs, truths)
    if not alive.all():
        overlap, truth = pairs.best(alive)
    flags = _true_boxes(overlap, truth)
    hits, scores = pairs.box[flags.any(1)], detections.scores

    if queries.box_crowd.any():  # a box in a crowd is neither true nor false
        keep = ~_in_crowds(detections, _by_query(queries, queries.box_crowd))
        keep[hits] = True
        before = offsets_of(keep)
        hits, scores, lengths = before[hits], scores[keep], np.diff(before[detections.offsets])
    return Matches(
        queries.order,
        queries.phrase_ids,
        queries.levels,
        positives=np.diff(offsets_of(alive)[truths.offsets]).astype(np.int32),
        lengths=lengths.astype(np.int32),
        scores=scores,
        hits=hits,
        hit_flags=flags[flags.any(1)],
        top_ious=top_ious[(counts > 0) & in_level(queries.levels, 0)],
    )
