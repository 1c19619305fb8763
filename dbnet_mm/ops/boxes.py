"""Batched box geometry."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dbnet_mm.ops.tensors import to_device

_SAME_BOX_IOU = 0.99
_NEARLY = 0.75
_MOST_LOG_GROWTH = math.log(1000 / 16)  # as in Faster R-CNN


class Boxes(NamedTuple):
    """Each image's boxes, padded to one length."""

    xyxy: Tensor  # (B, R, 4)
    valid: Tensor  # (B, R), False for padding

    def to(self, device: torch.device) -> "Boxes":
        return Boxes(to_device(self.xyxy, device), to_device(self.valid, device))


def pad_boxes(per_image: Sequence[Tensor]) -> Boxes:
    """Pad to the longest list, and to at least one box so that reductions are defined."""
    if torch.onnx.is_in_onnx_export():  # one image, and a length that is not known yet
        return Boxes(per_image[0][None], torch.ones_like(per_image[0][None, :, 0]).bool())
    filler = per_image[0].new_zeros(1, 4)
    xyxy = pad_sequence([*per_image, filler], batch_first=True)[:-1].float()
    counts = torch.tensor([len(boxes) for boxes in per_image])
    valid = torch.arange(xyxy.shape[1]) < counts[:, None]
    return Boxes(xyxy, to_device(valid, xyxy.device))


def join_boxes(batches: Sequence[Boxes]) -> Boxes:
    """Several batches as one, padded to the longest."""
    if len(batches) == 1:
        return batches[0]
    columns = (itertools.chain(*column) for column in zip(*batches, strict=True))
    return Boxes(*(pad_sequence(list(rows), batch_first=True) for rows in columns))


def take(values: Tensor, index: Tensor) -> Tensor:
    """``values[b, index[b]]`` for each image b: (B, R, ...) and (B, K) give (B, K, ...)."""
    return values[torch.arange(values.shape[0], device=index.device)[:, None], index]


def clip_boxes(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Clip (B, R, 4) to images of ``sizes`` (B, 2), given as (width, height)."""
    return boxes.clamp(min=0).minimum(sizes.repeat(1, 2)[:, None])


def _areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def _intersections(first: Tensor, second: Tensor) -> Tensor:
    # Contiguous coordinates let the CPU kernels vectorize.
    a = first.movedim(-1, 0).contiguous()[..., :, None]
    b = second.movedim(-1, 0).contiguous()[..., None, :]
    width = (a[2].minimum(b[2]) - a[0].maximum(b[0])).clamp_(min=0)
    height = (a[3].minimum(b[3]) - a[1].maximum(b[1])).clamp_(min=0)
    return width * height


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """(..., N, 4) and (..., M, 4) give (..., N, M). An empty box overlaps nothing."""
    shared = _intersections(first, second)
    union = _areas(first)[..., :, None] + _areas(second)[..., None, :] - shared
    return shared / union.clamp_(min=1e-9)


def pairwise_coverage(covers: Tensor, boxes: Tensor) -> Tensor:
    """The share of each of M boxes that lies inside each of N covers: (..., N, M)."""
    return _intersections(covers, boxes) / _areas(boxes)[..., None, :].clamp(min=1e-9)


def nearest_boxes(targets: Tensor, candidates: Tensor) -> Tensor:
    """For each target (B, G, 4), the index of the candidate (B, R, 4) that stands for it.

    Candidates come best first. Of those that overlap nearly as much as any, the first is taken:
    a detector that predicts sets gives one box of an object a high score and its twins low ones.
    """
    overlap = pairwise_iou(targets, candidates)
    best = overlap.amax(-1, keepdim=True)
    close = overlap >= torch.where(best > _SAME_BOX_IOU, best, _NEARLY * best)
    by_distance = torch.cdist(targets, candidates, p=1).argmin(-1)
    return torch.where(best[..., 0] > 0, close.byte().argmax(-1), by_distance)


def giou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """1 - generalized IoU of each pair of (..., 4). torchvision's masks make a GPU wait."""
    low, high = boxes[..., :2], boxes[..., 2:]
    shared = (high.minimum(targets[..., 2:]) - low.maximum(targets[..., :2])).clamp(min=0)
    hull = high.maximum(targets[..., 2:]) - low.minimum(targets[..., :2])
    shared, hull = shared[..., 0] * shared[..., 1], hull[..., 0] * hull[..., 1]
    union = _areas(boxes) + _areas(targets) - shared
    return 1 - (shared / (union + 1e-7) - (hull - union) / (hull + 1e-7))


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) * 0.5, boxes[..., 2:] - boxes[..., :2]


def box_deltas(
    boxes: Tensor, targets: Tensor, mask: Tensor, units: tuple[float, float] = (1.0, 1.0)
) -> Tensor:
    """R-CNN's offsets (..., 4) from ``boxes`` to ``targets``, and zero outside ``mask``.

    They are the centre's shift in box sides, then the log of each side's growth, each in its own
    of the two ``units``. Outside ``mask``, boxes may be empty.
    """
    centres, sides = _centres_and_sides(boxes)
    new_centres, new_sides = _centres_and_sides(targets)
    mask = mask[..., None]
    sides, new_sides = sides.where(mask, 1), new_sides.where(mask, 1)
    shift = (new_centres - centres).where(mask, 0) / sides
    return torch.cat([shift / units[0], (new_sides / sides).log() / units[1]], -1)


def apply_deltas(boxes: Tensor, deltas: Tensor, units: tuple[float, float] = (1.0, 1.0)) -> Tensor:
    """The boxes (..., 4) that :func:`box_deltas` lead to."""
    centres, sides = _centres_and_sides(boxes)
    growth = (deltas[..., 2:] * units[1]).clamp(-_MOST_LOG_GROWTH, _MOST_LOG_GROWTH).exp()
    centres, half = centres + sides * (deltas[..., :2] * units[0]), sides * growth * 0.5
    return torch.cat([centres - half, centres + half], -1)
