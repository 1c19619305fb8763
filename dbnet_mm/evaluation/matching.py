"""Deciding which of one image's detected boxes are true.

A query is a phrase asked of the image. Its truths are the boxes annotated with that phrase, and
its detections come best first. Each detection looks only at the truth that it overlaps most. It
is true if their IoU is above the threshold and no better detection has taken that truth. With the
truths A and B, at a threshold of 0.5::

    score  IoU with A  IoU with B
    0.9    0.8         0.4         true: it takes A
    0.8    0.8         0.7         false: it prefers A, which is taken
    0.7    0.0         0.4         false: too little overlap
    0.6    0.2         0.6         true: it takes B

Two more rules apply. Truths that are nearly the same box count as one, and a false detection that
lies in a crowd is dropped. All but the last are the official evaluator's.

An image may have a thousand queries, so all are matched at once, in flat arrays:

    Q: queries
    N: detections, of all queries
    G: truths, of all queries
    C: candidates, the detections of the queries that have truths
    K: the thresholds in ``DETECTION_IOUS``

IoU is float64, as in the official evaluator: results at exactly a threshold depend on it.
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
    """What the figures need of one image: scores and flags, but no boxes.

    A hit is a detection that is true at one threshold or more. There are H of them.
    """

    order: int  # the image's place in the split, which settles ties
    phrase_ids: np.ndarray  # (Q,)
    levels: np.ndarray  # (Q,) for in_level
    positives: np.ndarray  # (Q,) how many truths each query has, after merging duplicates
    lengths: np.ndarray  # (Q,) how many detections each query has
    scores: np.ndarray  # (N,) query by query, best first
    hits: np.ndarray  # (H,) ascending indices into scores
    hit_flags: np.ndarray  # (H, K) bool: at which thresholds each hit is true
    top_ious: np.ndarray  # (level-0 queries with truths, MAX_RANK): the first boxes' best IoUs


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _intersection(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The IoU of corresponding boxes, with broadcasting. An empty box overlaps nothing."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    shared = _intersection(a, b)
    union = _area(a) + _area(b) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)


def _first_of_each(values: np.ndarray) -> np.ndarray:
    """The index at which each distinct value first occurs."""
    return np.unique(values, return_index=True)[1]


def _boxes_by_query(queries: ImageQueries, wanted: np.ndarray) -> Ragged:
    """The ``wanted`` annotated boxes, in one row a query. Phrases that are not asked drop out."""
    wanted = wanted & np.isin(queries.box_phrase_ids, queries.phrase_ids)
    by_id = np.argsort(queries.phrase_ids)
    places = np.searchsorted(queries.phrase_ids, queries.box_phrase_ids[wanted], sorter=by_id)
    return Ragged.grouped(by_id[places], queries.boxes[wanted], len(by_id))


class _Candidates:
    """The detections that could be true, and their IoU with each truth of their own query.

    Most queries ask for something absent, so this leaves out most detections.
    """

    def __init__(self, detections: Detections, truths: Ragged) -> None:
        truth_counts, lengths = np.diff(truths.offsets), np.diff(detections.offsets)
        queries = np.flatnonzero(truth_counts)
        self.rows = ranges(detections.offsets[queries], lengths[queries])  # (C,) among the N
        self.queries = np.repeat(queries, lengths[queries])  # (C,)
        self.ranks = self.rows - detections.offsets[self.queries]  # (C,) 0 is a query's best

        # One entry for each pair of a candidate and a truth. A candidate's pairs are adjacent.
        self._pair_counts = truth_counts[self.queries]
        self._pair_starts = offsets_of(self._pair_counts)[:-1]
        self._pair_truths = ranges(truths.offsets[self.queries], self._pair_counts)
        pair_boxes = detections.boxes[np.repeat(self.rows, self._pair_counts)]
        self._pair_ious = iou(pair_boxes, truths.values[self._pair_truths])

    def preferences(self, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each candidate's largest IoU, and the truth that gives it: the earliest on a tie.

        Only the truths marked in ``counted`` (G,) take part. Both results are (C,).
        """
        ious = np.where(counted[self._pair_truths], self._pair_ious, -1)
        best = np.maximum.reduceat(ious, self._pair_starts)
        is_best = ious == np.repeat(best, self._pair_counts)
        best_truths = np.where(is_best, self._pair_truths, len(counted))
        return best, np.minimum.reduceat(best_truths, self._pair_starts)


def _duplicate_pairs(truths: Ragged) -> tuple[np.ndarray, np.ndarray]:
    """The pairs of one query's truths that are nearly the same box, each in both orders."""
    counts = np.diff(truths.offsets)
    siblings = np.repeat(counts, counts)  # (G,) how many truths each truth's query has
    first = np.repeat(np.arange(len(truths.values)), siblings)
    second = ranges(np.repeat(truths.offsets[:-1], counts), siblings)
    alike = iou(truths.values[first], truths.values[second]) > _DUPLICATE_IOU
    alike &= first != second
    return first[alike], second[alike]


def _merge_duplicates(candidates: _Candidates, truths: Ragged) -> np.ndarray:
    """(G,) bool: which truths still count once duplicates are merged.

    The official evaluator walks down a query's detections, and each removes the duplicates of the
    truth that it prefers. A removal changes what later detections prefer, so this goes in rounds.
    In a round, each query's first detection that has something to remove does so.
    """
    first, second = _duplicate_pairs(truths)
    counted = np.ones(len(truths.values), bool)
    while (unmerged := counted[first] & counted[second]).any():
        _, preferred = candidates.preferences(counted)
        removers = np.flatnonzero(np.isin(preferred, first[unmerged]))
        if not len(removers):
            break  # duplicates that no detection prefers stay apart
        earliest = removers[_first_of_each(candidates.queries[removers])]
        counted[second[np.isin(first, preferred[earliest])]] = False
    return counted


def _true_flags(ious: np.ndarray, preferred: np.ndarray) -> np.ndarray:
    """(C, K) bool. A truth goes to the first candidate above the threshold that prefers it."""
    flags = np.zeros((len(ious), len(DETECTION_IOUS)), bool)
    for column, threshold in enumerate(DETECTION_IOUS):
        close = np.flatnonzero(ious > threshold)
        flags[close[_first_of_each(preferred[close])], column] = True
    return flags


def _top_ious(candidates: _Candidates, ious: np.ndarray, queries: int) -> np.ndarray:
    """(Q, MAX_RANK): the best IoU of each query's first detections, and 0 where it has fewer."""
    top = candidates.ranks < MAX_RANK
    result = np.zeros((queries, MAX_RANK))
    result[candidates.queries[top], candidates.ranks[top]] = ious[top]
    return result


def _in_crowds(detections: Detections, crowds: Ragged) -> np.ndarray:
    """(N,) bool: the detections that lie more than half inside a crowd of their phrase."""
    inside = np.zeros(len(detections.scores), bool)
    for query in np.flatnonzero(np.diff(crowds.offsets)).tolist():
        rows = slice(*detections.offsets[query : query + 2])
        boxes = detections.boxes[rows, None]
        covered = _intersection(boxes, crowds[query]) > _CROWD_COVERAGE * _area(boxes)
        inside[rows] = covered.any(1)
    return inside


def _keep_detections(matches: Matches, keep: np.ndarray) -> Matches:
    """``matches`` with only the detections marked in ``keep`` (N,), which must mark every hit."""
    kept_before = offsets_of(keep)  # a kept detection's new index
    lengths = np.diff(kept_before[offsets_of(matches.lengths)]).astype(np.int32)
    hits = kept_before[matches.hits]
    return matches._replace(lengths=lengths, scores=matches.scores[keep], hits=hits)


def match_image(queries: ImageQueries, detections: Detections) -> Matches:
    """Match every query's detections with its truths, by the rules at the top of this file."""
    truths = _boxes_by_query(queries, ~queries.box_crowd)
    candidates = _Candidates(detections, truths)

    # Localization is measured against every truth, before duplicates are merged.
    ious, preferred = candidates.preferences(np.ones(len(truths.values), bool))
    localized = in_level(queries.levels, 0) & (np.diff(truths.offsets) > 0)
    top_ious = _top_ious(candidates, ious, len(truths))[localized]

    counted = _merge_duplicates(candidates, truths)
    if not counted.all():
        ious, preferred = candidates.preferences(counted)
    flags = _true_flags(ious, preferred)
    is_hit = flags.any(1)
    counted_before = offsets_of(counted)
    matches = Matches(
        queries.order,
        queries.phrase_ids,
        queries.levels,
        positives=np.diff(counted_before[truths.offsets]).astype(np.int32),
        lengths=np.diff(detections.offsets).astype(np.int32),
        scores=detections.scores,
        hits=candidates.rows[is_hit],
        hit_flags=flags[is_hit],
        top_ious=top_ious,
    )
    if not queries.box_crowd.any():
        return matches
    keep = ~_in_crowds(detections, _boxes_by_query(queries, queries.box_crowd))
    keep[matches.hits] = True
    return _keep_detections(matches, keep)


def judge_boxes(
    queries: ImageQueries, detections: Detections, threshold: float
) -> tuple[np.ndarray, Ragged]:
    """For a picture: which detections (N,) are false at this IoU, and each query's missed boxes."""
    truths = _boxes_by_query(queries, ~queries.box_crowd)
    candidates = _Candidates(detections, truths)
    is_missed = _merge_duplicates(candidates, truths)
    ious, preferred = candidates.preferences(is_missed)
    is_hit = _true_flags(ious, preferred)[:, DETECTION_IOUS.index(threshold)]
    is_false = ~_in_crowds(detections, _boxes_by_query(queries, queries.box_crowd))
    is_false[candidates.rows[is_hit]] = is_missed[preferred[is_hit]] = False
    return is_false, Ragged(truths.values[is_missed], offsets_of(is_missed)[truths.offsets])
