"""The mmengine metric."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.dist import all_gather_object, get_rank
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from dbnet_mm.evaluation.matching import Detections, Matches, match_image
from dbnet_mm.evaluation.result_files import as_written
from dbnet_mm.evaluation.result_writer import ResultWriter
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import format_scores, headline
from dbnet_mm.utils.heap import release_free_memory

_IMAGES_PER_RELEASE = 20


def _detections(predictions: dict, queries: int) -> Detections:
    labels, scores, boxes = (predictions[k].cpu().numpy() for k in ("labels", "scores", "bboxes"))
    next_label, rising = np.diff(labels), scores[1:] > scores[:-1]
    if (next_label < 0).any() or (rising & (next_label == 0)).any():
        order = np.lexsort((-scores, labels))
        labels, scores, boxes = labels[order], scores[order], boxes[order]
    return as_written(Detections(np.searchsorted(labels, np.arange(queries + 1)), boxes, scores))


@METRICS.register_module()
class PhraseMetric(BaseMetric):
    """Recall, median and mean IoU, and mAP and gAP at each level that the dataset asks.

    Each image is matched as it arrives, and only its scores are kept. Ranks never exchange
    those: each counts its own boxes above everyone's true boxes. The full figures of the last
    evaluation are in ``scores``.

    Args:
        results_dir: an empty folder for the official ``level_N.txt`` files.
        prefix: for the names of the logged figures.
    """

    default_prefix = "phrase"

    def __init__(self, results_dir: str | None = None, prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)
        self.results_dir = results_dir
        self.scores = Scores()
        self._unreadable: set[str] = set()
        self._writer: ResultWriter | None = None

    @property
    def _levels(self) -> range:
        return range((self.dataset_meta or {}).get("level", 2) + 1)

    def _result_writer(self) -> ResultWriter | None:
        if self._writer is None and self.results_dir:
            self._writer = ResultWriter(Path(self.results_dir), self._levels)
        return self._writer

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            queries = sample["queries"]
            if "image_error" in sample:
                print_log(f"Counted as a miss: {sample['image_error']}", "current", logging.WARNING)
                self._unreadable.add(sample["image_error"])
                detections = Detections.none(len(queries.phrase_ids))
            else:
                detections = _detections(sample["pred_instances"], len(queries.phrase_ids))
            self.results.append(match_image(queries, detections))
            if len(self.results) % _IMAGES_PER_RELEASE == 0:
                release_free_memory()
            if writer := self._result_writer():
                writer.add(queries, detections)

    def compute_metrics(self, results: list[Matches]) -> dict[str, float]:
        """Every rank calls this with its own images."""
        # A sampler that evens out the ranks repeats images; the lowest rank keeps each.
        seen = all_gather_object([image.order for image in results])
        taken = {order for orders in seen[: get_rank()] for order in orders}
        images = list({m.order: m for m in results if m.order not in taken}.values())

        scores = Scores(official_queries=(self.dataset_meta or {}).get("official_queries", False))
        unreadable = set().union(*all_gather_object(self._unreadable))
        scores.note("unreadable images, counted as misses", len(unreadable))
        for level in self._levels:
            scores.add_level(images, level, all_gather_object)
        self.scores = scores
        print_log("\n" + format_scores(scores), "current")
        return headline(scores)

    def evaluate(self, size: int) -> dict[str, float]:
        if writer := self._result_writer():
            writer.finish()
        figures = self.compute_metrics(self.results)
        self.results.clear()
        self._unreadable, self._writer = set(), None
        return {f"{self.prefix}/{name}": value for name, value in figures.items()}
