"""Figures for data with classes: COCO's AP, and each class's precision and recall.

They describe what ``detect`` gives: every class is asked of every photo, at its NMS. The paper's
figures, in ``scoring``, ask a sample of the pairs and suppress more.
"""

import io
from collections import defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dbnet_mm.data.tables.columns import Ragged, offsets_of
from dbnet_mm.data.tables.queries import ImageQueries
from dbnet_mm.evaluation.matching import DETECTION_IOUS, Detections, match_image

COCO_BOXES = 100  # the best of each photo count for AP
COUNTED_BOXES = 1_000  # and so many for precision and recall, so that a crowded photo is no loss
COUNTING_IOU = 0.5
_AP50, _AP75 = 0, 5  # places among COCO's ten thresholds, from 0.5 to 0.95


class PhotoObjects(NamedTuple):
    """What the figures need of one photo. Classes are named by their phrase ids."""

    queries: ImageQueries
    # The best boxes, for AP.
    best_ids: np.ndarray  # (B,)
    best_boxes: np.ndarray  # (B, 4)
    best_scores: np.ndarray  # (B,)
    # All boxes but those in crowds, for precision and recall.
    ids: np.ndarray  # (N,)
    scores: np.ndarray  # (N,)
    is_true: np.ndarray  # (N,) bool
    positives: np.ndarray  # (Q,) each query's truths


def _best(detections: Detections, count: int) -> Detections:
    """The photo's ``count`` best boxes, still grouped by query."""
    keep = np.zeros(len(detections.scores), bool)
    keep[np.argsort(-detections.scores, kind="stable")[:count]] = True
    offsets = offsets_of(keep)[detections.offsets]
    return Detections(offsets, detections.boxes[keep], detections.scores[keep])


def match_objects(queries: ImageQueries, detections: Detections) -> PhotoObjects:
    counted = _best(detections, COUNTED_BOXES)
    best, matches = _best(counted, COCO_BOXES), match_image(queries, counted)
    is_true = np.zeros(len(matches.scores), bool)
    is_true[matches.hits] = matches.hit_flags[:, DETECTION_IOUS.index(COUNTING_IOU)]
    return PhotoObjects(
        queries,
        best_ids=np.repeat(queries.phrase_ids, np.diff(best.offsets)),
        best_boxes=best.boxes,
        best_scores=best.scores,
        ids=np.repeat(queries.phrase_ids, matches.lengths),
        scores=matches.scores,
        is_true=is_true,
        positives=matches.positives,
    )


class ClassResult(NamedTuple):
    """One class over all photos."""

    ap: np.ndarray | None  # (10,) at each of COCO's thresholds; None without truths
    truths: int
    scores: np.ndarray  # of its boxes
    is_true: np.ndarray

    def as_json(self, threshold: float | None) -> dict[str, Any]:
        """A figure that has no meaning, such as the precision of no boxes, is None."""
        figures = _ap_figures(self.ap) | {"truths": self.truths}
        if threshold is None:
            return figures
        passing = self.is_true[self.scores >= threshold]
        found = int(passing.sum())
        return figures | {
            "boxes": len(passing),
            "precision": found / len(passing) if len(passing) else None,
            "recall": found / self.truths if self.truths else None,
        }


@dataclass(frozen=True)
class ClassScores:
    photos: int
    classes: dict[str, ClassResult]  # by name
    queries: int  # pairs of a photo and a class that were asked
    absent_queries: int

    def as_json(self, threshold: float | None) -> dict[str, Any]:
        """As in COCO, the means leave out classes without truths."""
        aps = [result.ap for result in self.classes.values() if result.ap is not None]
        per_class = {name: result.as_json(threshold) for name, result in self.classes.items()}
        means = _ap_figures(np.mean(aps, axis=0) if aps else None)
        return means | {"threshold": threshold, "per_class": per_class}


def _ap_figures(ap: np.ndarray | None) -> dict[str, Any]:
    if ap is None:
        return dict.fromkeys(("AP", "AP50", "AP75"))
    return {"AP": float(ap.mean()), "AP50": float(ap[_AP50]), "AP75": float(ap[_AP75])}


def _coco_entry(photo: int, box: list[float], **extra: float) -> dict[str, Any]:
    x1, y1, x2, y2 = box
    size = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1)}
    return {"image_id": photo, "category_id": 1, **size, **extra}


def _coco_ap(truths: list[dict], found: list[dict]) -> np.ndarray | None:
    """One class's AP at the ten thresholds, by pycocotools.

    Given all classes at once, it would visit every pair of a class and a photo, even empty ones.
    """
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    if all(truth["iscrowd"] for truth in truths):
        return None
    photos = [{"id": id} for id in {entry["image_id"] for entry in (*truths, *found)}]
    with redirect_stdout(io.StringIO()):
        sides = COCO(), COCO()
        for side, entries in zip(sides, (truths, found), strict=True):
            numbered = [entry | {"id": id} for id, entry in enumerate(entries, 1)]
            side.dataset = {"images": photos, "categories": [{"id": 1}], "annotations": numbered}
            side.createIndex()
        evaluation = COCOeval(*sides, "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]  # objects of all sizes
        evaluation.params.maxDets = [COCO_BOXES]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation.eval["precision"][:, :, 0, 0, 0].mean(1)


def score_classes(photos: Sequence[PhotoObjects], names: dict[int, str]) -> ClassScores:
    """``names`` gives each class's name by its phrase id."""
    truths, found = defaultdict(list), defaultdict(list)
    for photo in photos:
        queries = photo.queries
        for id, box, crowd in zip(
            queries.box_phrase_ids.tolist(), queries.boxes.tolist(), queries.box_crowd, strict=True
        ):
            truths[id].append(_coco_entry(queries.order, box, iscrowd=int(crowd)))
        for id, box, score in zip(
            photo.best_ids.tolist(), photo.best_boxes.tolist(), photo.best_scores, strict=True
        ):
            found[id].append(_coco_entry(queries.order, box, score=float(score)))

    def joined(column: str) -> np.ndarray:
        return np.concatenate([getattr(photo, column) for photo in photos])

    count = max(names) + 1
    asked = np.concatenate([photo.queries.phrase_ids for photo in photos])
    positives = np.bincount(asked, joined("positives"), count)
    scores = Ragged.grouped(joined("ids"), joined("scores"), count)
    is_true = Ragged.grouped(joined("ids"), joined("is_true"), count)
    classes = {
        name: ClassResult(
            _coco_ap(truths[id], found[id]), int(positives[id]), scores[id], is_true[id]
        )
        for id, name in names.items()
    }
    return ClassScores(len(photos), classes, len(asked), int((joined("positives") == 0).sum()))
