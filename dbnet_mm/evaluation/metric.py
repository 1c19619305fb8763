"""The mmengine metric: scoring images, and writing their results, on any number of ranks."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import METRICS
from mmengine.dist import all_gather_object, barrier, get_rank
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from dbnet_mm.data.tables.queries import ImageQueries, in_level
from dbnet_mm.evaluation.classes import PhotoObjects, match_objects, score_classes
from dbnet_mm.evaluation.matching import Detections, Matches, match_image
from dbnet_mm.evaluation.result_files import as_written, format_lines, result_file
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import format_scores, headline
from dbnet_mm.utils.heap import release_free_memory

_IMAGES_PER_RELEASE = 20


def _detections(sample: dict, field: str) -> Detections:
    """A sample's predictions, grouped by query and best first. Our own come in that order."""
    queries = len(sample["queries"].phrase_ids)
    if "image_error" in sample:
        return Detections.none(queries)
    labels, scores, boxes = (sample[field][k].cpu().numpy() for k in ("labels", "scores", "bboxes"))
    next_label, rising = np.diff(labels), scores[1:] > scores[:-1]
    if (next_label < 0).any() or (rising & (next_label == 0)).any():
        order = np.lexsort((-scores, labels))
        labels, scores, boxes = labels[order], scores[order], boxes[order]
    return Detections(np.searchsorted(labels, np.arange(queries + 1)), boxes, scores)


class ResultWriter:
    """Writes result files. Each rank appends to its own parts in ``folder``, which all share."""

    def __init__(self, folder: Path, levels: Iterable[int]) -> None:
        self.folder = folder
        # By level, for each image: its place in the split, and its start and size in the part.
        self._blocks: dict[int, list[tuple[int, int, int]]] = {level: [] for level in levels}

    def _part(self, level: int, rank: int) -> Path:
        return self.folder / f"level_{level}.rank{rank}"

    def add(self, queries: ImageQueries, detections: Detections) -> None:
        lines = format_lines(queries.phrase_ids, detections)
        for level, blocks in self._blocks.items():
            block = "".join(compress(lines, in_level(queries.levels, level)))
            with self._part(level, get_rank()).open("ab") as part:
                start = part.tell()
                size = part.write(f"{queries.image_id}:\n{block}".encode()) if block else 0
            blocks.append((queries.order, start, size))

    def finish(self) -> None:
        """Join the parts in the order of the split, each image once. All ranks must call it."""
        by_rank = all_gather_object(self._blocks)
        if get_rank() == 0:
            for level in self._blocks:
                self._join(level, [blocks[level] for blocks in by_rank])
        barrier()

    def _join(self, level: int, by_rank: list[list[tuple[int, int, int]]]) -> None:
        target = result_file(self.folder, level)
        if len(by_rank) == 1 and by_rank[0] == sorted(by_rank[0]):
            self._part(level, 0).rename(target)
            return
        places: dict[int, tuple[int, int, int]] = {}
        for rank, blocks in enumerate(by_rank):
            for order, start, size in blocks:
                places.setdefault(order, (rank, start, size))
        paths = [self._part(level, rank) for rank in range(len(by_rank))]
        with ExitStack() as stack, target.open("wb") as joined:
            parts = [stack.enter_context(path.open("ab+")) for path in paths]
            for _, (rank, start, size) in sorted(places.items()):
                parts[rank].seek(start)
                joined.write(parts[rank].read(size))
        for path in paths:
            path.unlink()


@METRICS.register_module()
class PhraseMetric(BaseMetric):
    """Recall, median and mean IoU, and mAP and gAP at each level that the dataset asks.

    Data with classes also gets COCO's AP, from each sample's ``pred_objects``.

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
        self.threshold: float | None = None  # the model's; set it for each class's precision
        self._objects: list[PhotoObjects] = []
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
            if queries.has_classes:
                objects = match_objects(queries, _detections(sample, "pred_objects"))
                self._objects.append(objects)
            detections = as_written(_detections(sample, "pred_instances"))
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
        objects = {p.queries.order: p for part in all_gather_object(self._objects) for p in part}
        if objects:
            names = (self.dataset_meta or {})["class_names"]
            scores.coco = score_classes([objects[order] for order in sorted(objects)], names)
            scores.threshold = self.threshold
        self.scores = scores
        return headline(scores)

    def evaluate(self, size: int) -> dict[str, float]:
        if writer := self._result_writer():
            writer.finish()
        figures = self.compute_metrics(self.results)
        print_log("\n" + format_scores(self.scores), "current")
        self.results.clear()
        self._objects, self._unreadable, self._writer = [], set(), None
        return {f"{self.prefix}/{name}": value for name, value in figures.items()}
