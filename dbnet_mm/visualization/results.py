"""Pictures of test results: what was found, what was missed, and what is false."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image

from dbnet_mm.evaluation.classes import COUNTING_IOU
from dbnet_mm.evaluation.matching import Detections, judge_boxes
from dbnet_mm.visualization.drawing import (
    Mark,
    can_draw,
    draw_marks,
    one_line,
    save_picture,
    with_text,
)

_KEY = "Solid: found.  Dashed: missed.  Crossed: false."
_MOST_ROWS = 40


def pixels_of_inputs(inputs: torch.Tensor) -> np.ndarray:
    return inputs.cpu().permute(1, 2, 0).flip(2).numpy()


def result_marks(sample: Any, threshold: float) -> dict[int, list[Mark]]:
    """By query: each box from ``threshold`` up, crossed if it is false, and each miss, dashed."""
    queries = sample.queries
    found = sample.pred_objects if queries.has_classes else sample.pred_instances
    found = found[found.scores >= threshold].cpu().numpy()
    offsets = np.searchsorted(found.labels, np.arange(len(queries.phrase_ids) + 1))
    detections = Detections(offsets, found.bboxes, found.scores)
    is_false, missed = judge_boxes(queries, detections, COUNTING_IOU)
    marks: dict[int, list[Mark]] = {}
    for query, phrase_id in enumerate(queries.phrase_ids.tolist()):
        rows = range(offsets[query], offsets[query + 1])
        own = [Mark(found.bboxes[row], "", phrase_id, crossed=bool(is_false[row])) for row in rows]
        if own := own + [Mark(box, "", phrase_id, dashed=True) for box in missed[query]]:
            marks[query] = own
    return marks


def draw_result(image: np.ndarray, sample: Any, threshold: float) -> Image.Image:
    """The boxes, with the names in a key beside the photo, where they hide nothing."""
    marks = result_marks(sample, threshold)
    photo = one_line(Path(sample.img_path).name, 44)
    heading = photo if can_draw(photo) else "", f"Boxes from score {threshold:.3g}", _KEY, ""
    lines: list[tuple[str, int | None]] = [(text, None) for text in heading]
    for query, own in list(marks.items())[:_MOST_ROWS]:
        name = sample.text[query] if can_draw(sample.text[query]) else f"#{own[0].colour}"
        missed, false = sum(mark.dashed for mark in own), sum(mark.crossed for mark in own)
        counts = f"{len(own) - missed - false} found, {missed} missed, {false} false"
        lines.append((f"{one_line(name, 90)}: {counts}", own[0].colour))
    if len(marks) > _MOST_ROWS:
        lines.append((f"and {len(marks) - _MOST_ROWS:,} more phrases", None))
    # Truths and predictions are in the photo's own pixels, which a pipeline may have resized.
    scale = np.tile(np.divide(image.shape[1::-1], sample.ori_shape[::-1]), 2)
    scaled = [mark._replace(box=mark.box * scale) for own in marks.values() for mark in own]
    return with_text(draw_marks(image, scaled), lines)


class ResultPictureHook(Hook):
    """Draws every test image into ``folder``, on the screen, or both."""

    def __init__(
        self, folder: str | None, threshold: float, show: bool = False, wait_time: float = 2
    ) -> None:
        self.folder, self.threshold, self.show, self.wait_time = folder, threshold, show, wait_time

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for inputs, sample in zip(data_batch["inputs"], outputs, strict=True):
            if "image_error" in sample:
                continue
            picture = draw_result(pixels_of_inputs(inputs), sample, self.threshold)
            if self.folder:
                save_picture(picture, Path(self.folder) / f"{sample.img_id}_result.jpg")
            if self.show:
                picture.show()
                time.sleep(self.wait_time)
