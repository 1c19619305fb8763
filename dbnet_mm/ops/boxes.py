"""Batched box geometry."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dbnet_mm.ops.tensors import to_device

_SAME_BOX_IOU = 0.99
_NEARLY = 0.75


class Boxes(NamedTuple):
    """Each image's boxes, padded to one length."""

    xyxy: Tensor  # (B, R, 4)
    valid: Tensor  # (B, R), False for padding


def pad_boxes(per_image: Sequence[Tensor]) -> Boxes:
    """Pad to the longest list, and to at least one box so that reductions are defined."""
    if torch.onnx.is_in_onnx_export():  # one image, and a length that is not known yet
        return Boxes(per_image[0][None], torch.ones_like(per_image[0][None, :, 0]).bool())
    filler = per_image[0].new_zeros(1, 4)
    xyxy = pad_sequence([*per_image, filler], batch_first=True)[:-1].float()
    counts = torch.tensor([len(boxes) for boxes in per_image])
    valid = torch.arange(xyxy.shape[1]) < counts[:, None]
    return Boxes(xyxy, to_device(valid, xyxy.device))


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
