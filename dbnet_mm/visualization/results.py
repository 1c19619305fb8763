"""Pictures of test results."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image

from dbnet_mm.data.tables.queries import in_level
from dbnet_mm.models import samples as unpack
from dbnet_mm.visualization.drawing import PALETTE, Mark, can_draw, draw_marks, save_picture


def pixels_of_inputs(inputs: torch.Tensor) -> np.ndarray:
    return unpack.bgr_to_rgb([inputs.cpu()])[0].permute(1, 2, 0).numpy()


def draw_result(image: np.ndarray, sample: Any) -> Image.Image:
    """For a few of the image's own phrases: the best box, solid, and the truths, dashed."""
    queries, found = sample.queries, sample.pred_instances
    marks: list[Mark] = []
    shown: set[bytes] = set()
    for query in np.flatnonzero(in_level(queries.levels, 0)):
        truths = queries.boxes[queries.box_phrase_ids == queries.phrase_ids[query]]
        if truths.tobytes() in shown or len(shown) == len(PALETTE):
            continue
        marks += [Mark(box, colour=len(shown), dashed=True) for box in truths]
        for best in (found.labels == query).nonzero()[:1, 0]:
            name = sample.text[query] if can_draw(sample.text[query]) else f"#{query + 1}"
            label = f"{name} {found.scores[best]:.2f}"
            marks.append(Mark(found.bboxes[best].tolist(), label, len(shown)))
        shown.add(truths.tobytes())
    return draw_marks(image, marks)


class ResultPictureHook(Hook):
    """Draws every test image into ``folder``, on the screen, or both."""

    def __init__(self, folder: str | None, show: bool = False, wait_time: float = 2) -> None:
        self.folder, self.show, self.wait_time = folder, show, wait_time

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None
    ) -> None:
        for inputs, sample in zip(data_batch["inputs"], outputs, strict=True):
            if "image_error" in sample:
                continue
            picture = draw_result(pixels_of_inputs(inputs), sample)
            if self.folder:
                save_picture(picture, Path(self.folder) / f"{sample.img_id}_result.jpg")
            if self.show:
                picture.show()
                time.sleep(self.wait_time)
