"""From matches to recall, mAP and gAP."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from dbnet_mm.data.tables.queries import in_level
from dbnet_mm.evaluation.classes import ClassScores
from dbnet_mm.evaluation.matching import DETECTION_IOUS, MAX_RANK, Matches
from dbnet_mm.evaluation.ranking import Hits, PhraseOrder, count_above, hits_of

LOCALIZATION_IOUS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
# The official evaluator's third threshold is a hair above 0.3.
_LOCALIZATION_THRESHOLDS = np.array([0.1, 0.2, 0.1 + 0.2, 0.4, 0.5, 0.6, 0.7])
HIGHEST_THRESHOLD = 0.9999  # that calibration may choose

Gather = Callable[[Any], list]  # every process's value, in every process


def _alone(value: Any) -> list:
    return [value]


class Curve(NamedTuple):
    """All phrases' boxes in one ranking, sampled at each true box."""

    scores: np.ndarray  # falling
    detected: np.ndarray  # boxes down to and including this one
    truths: int
    saturated: int = 0  # boxes, true or false, that score HIGHEST_THRESHOLD or more

    @property
    def precision(self) -> np.ndarray:
        return np.arange(1, len(self.scores) + 1) / self.detected

    @property
    def recall(self) -> np.ndarray:
        return np.arange(1, len(self.scores) + 1) / max(self.truths, 1)


@dataclass
class Scores:
    """The figures of one evaluation. ``notes`` counts the cases that deserve a word."""

    localization: dict[str, Any] | None = None
    detection: dict[str, Any] = field(default_factory=lambda: {"iou_thresholds": DETECTION_IOUS})
    curves: dict[tuple[int, float], Curve] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    official_queries: bool = False
    coco: ClassScores | None = None  # for data with classes
    threshold: float | None = None  # the model's, at which each class's boxes are counted

    @property
    def levels(self) -> list[int]:
        return sorted({level for level, _ in self.curves})

    def note(self, case: str, count: int) -> None:
        if count:
            self.notes[case] = self.notes.get(case, 0) + int(count)

    def as_json(self) -> dict[str, Any]:
        coco = {"coco": self.coco.as_json(self.threshold)} if self.coco else {}
        return coco | {
            "localization": self.localization,
            "detection": self.detection,
            "query_sets": "official" if self.official_queries else "built",
            "notes": self.notes,
        }

    def add_level(self, images: Sequence[Matches], level: int, gather: Gather = _alone) -> None:
        """Score one level. With several processes, each passes its own images."""
        if level == 0:
            tops = np.concatenate([np.zeros((0, MAX_RANK)), *(m.top_ious for m in images)])
            self.localization = localization_figures(np.concatenate(gather(tops)))
        phrase_order, positives, queries, absent = _phrase_totals(images, level, gather)
        hits = Hits.join(gather(Hits.join([hits_of(image, level) for image in images])))
        above = sum(gather(count_above(images, level, hits, phrase_order))) + hits.ties
        overall, in_phrase = above
        phrases = phrase_order(hits.phrase_ids)

        saturated = sum(gather(sum(_count_saturated(image, level) for image in images)))

        mean_ap, global_ap = [], []
        for true, threshold in zip(hits.flags.T, DETECTION_IOUS, strict=True):
            per_phrase = average_precisions(phrases[true], in_phrase[true], positives)
            mean_ap.append(float(per_phrase.sum() / max(np.count_nonzero(positives), 1)))
            total, one_group = positives.sum(keepdims=True), np.zeros(true.sum(), int)
            global_ap.append(float(average_precisions(one_group, overall[true], total)[0]))
            order = np.argsort(overall[true])
            curve = Curve(hits.scores[true][order], overall[true][order] + 1, int(total[0]))
            self.curves[level, threshold] = curve._replace(saturated=saturated)
        self.detection[f"level_{level}"] = {
            "mAP": mean_ap,
            "gAP": global_ap,
            "num_queries": queries,
            "num_absent_queries": absent,
        }
        self.note(f"level {level}: phrases with no truth, left out of mAP", (positives == 0).sum())


def _count_saturated(image: Matches, level: int) -> int:
    boxes = np.flatnonzero(image.scores >= HIGHEST_THRESHOLD)
    queries = np.searchsorted(image.lengths.cumsum(), boxes, side="right")
    return int(in_level(image.levels[queries], level).sum())


def localization_figures(top_ious: np.ndarray) -> dict[str, Any]:
    """From each query's IoU at ranks 1 to 10."""
    best = np.maximum.accumulate(top_ious, axis=1)
    found = (best >= _LOCALIZATION_THRESHOLDS[:, None, None]).sum(1)
    first = np.sort(top_ious[:, 0]) if len(top_ious) else np.zeros(1)
    return {
        "iou_thresholds": LOCALIZATION_IOUS,
        "ranks": list(range(1, MAX_RANK + 1)),
        "num_queries": len(top_ious),
        "recall": (found / len(first)).tolist(),
        "median_iou": float(np.median(first)),
        "mean_iou": float(first.mean()),
    }


def average_precisions(groups: np.ndarray, above: np.ndarray, positives: np.ndarray) -> np.ndarray:
    """All-point interpolated AP of each group.

    True box i belongs to ``groups[i]`` and has ``above[i]`` of that group's boxes before it.
    ``positives`` counts each group's truths. Every true box adds, divided by that count, the best
    precision at its own place or any later one.
    """
    order = np.lexsort((above, groups))
    groups, above = groups[order], above[order]
    found = np.arange(1, len(groups) + 1) - np.searchsorted(groups, groups)
    # That is a running maximum from the end, which must restart at each group. Precisions become
    # integer codes, and each group's are lowered below all of the group before it.
    values, codes = np.unique(found / (above + 1), return_inverse=True)
    lift = groups * len(values)
    envelope = values[np.maximum.accumulate((codes - lift)[::-1])[::-1] + lift]
    return np.bincount(groups, envelope, len(positives)) / np.maximum(positives, 1)


def _phrase_totals(
    images: Sequence[Matches], level: int, gather: Gather
) -> tuple[PhraseOrder, np.ndarray, int, int]:
    """The level's phrases, each one's truths, and the numbers of all and of absent queries."""
    ids, positives = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)]
    for image in images:
        asked = in_level(image.levels, level)
        ids.append(image.phrase_ids[asked])
        positives.append(image.positives[asked])
    all_ids, counts = np.concatenate(ids), np.concatenate(positives)
    order = PhraseOrder(np.concatenate(gather(np.unique(all_ids))))
    present = counts > 0
    totals = np.bincount(order(all_ids[present]), counts[present], len(order.ids))
    queries, absent = np.sum(gather([len(counts), (~present).sum()]), axis=0)
    return order, np.sum(gather(totals.astype(np.int64)), axis=0), int(queries), int(absent)
