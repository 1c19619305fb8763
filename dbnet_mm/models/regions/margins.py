"""Boxes as loose or as tight as the user draws them.

People leave more or less room around an object than a pretrained model does. A few examples are
enough to measure how much, and classes that were taught by example then get that margin.

Shapes: B images, R regions, N classes, E examples. A margin is a share of the box, on each side.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from dbnet_mm.models.regions.refiner import box_sides
from dbnet_mm.ops.boxes import clip_boxes, nearest_boxes, pairwise_iou
from dbnet_mm.utils.thread_flag import ThreadFlag

# Inside ``WITHOUT_MARGINS.on()``, a model gives its boxes as they were before it had margins.
WITHOUT_MARGINS = ThreadFlag()

_LEAST_FIT, _MOST_MARGIN = 0.4, 0.15
# As if there were so many more examples: of no margin at all, and of the common one in each class.
_COMMON_DOUBT, _CLASS_DOUBT = 3, 10
_UNLIKELY, _LIKELY = 0.02, 0.05  # between these scores, a region gets more and more of the margin


def margins_around(examples: Tensor, boxes: Tensor) -> list[float]:
    """How far ``examples`` (E, 4) reach past their regions among ``boxes`` (R, 4) that fit."""
    found = boxes[nearest_boxes(examples[None], boxes[None])[0]]
    fits = pairwise_iou(examples, found).diagonal() > _LEAST_FIT
    margins = (box_sides(examples[fits]) / box_sides(found[fits]) - 1).mean(1) / 2
    return margins.clamp(-_MOST_MARGIN, _MOST_MARGIN).tolist()


def class_margins(measured: Sequence[Sequence[float]]) -> list[float]:
    """One margin a class from those of its examples. One person drew them, so all classes count.

    A class with a single example gets none: on varied objects, that guess does more harm than good.
    """
    common = sum(map(sum, measured)) / (sum(map(len, measured)) + _COMMON_DOUBT)
    return [
        (sum(own) + _CLASS_DOUBT * common) / (len(own) + _CLASS_DOUBT) if len(own) > 1 else 0.0
        for own in measured
    ]


def add_margins(boxes: Tensor, logits: Tensor, margins: Tensor, sizes: Tensor) -> Tensor:
    """Give ``boxes`` (B, R, 4) the ``margins`` (N,) of their best class by ``logits`` (B, N, R).

    Regions of no class stay as they are, and none leaves its photo of ``sizes`` (B, 2).
    """
    best, classes = logits.max(1)
    share = ((best.sigmoid() - _UNLIKELY) / (_LIKELY - _UNLIKELY)).clamp(0, 1)
    room = (share * margins[classes])[..., None] * (boxes[..., 2:] - boxes[..., :2])
    return clip_boxes(boxes + torch.cat([-room, room], 2), sizes)
