"""From logits to each phrase's boxes. Shapes are named as in ``dbnet_mm.ops``."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dbnet_mm.ops.nms import nms_per_phrase, suppression_matrix

PAPER_NMS_IOU = 0.3
DETECT_NMS_IOU = 0.5  # keeps objects that overlap, such as a cow behind its calf

# Pairs scored at a time: few enough for the CPU's cache, enough to keep a GPU busy.
_CPU_PAIRS, _GPU_PAIRS = 1 << 19, 1 << 26
_MIN_PHRASES = 256


class Selection(NamedTuple):
    """One image's N detections, ordered by phrase and then by falling score."""

    phrases: Tensor  # (N,) index of the phrase
    regions: Tensor  # (N,) index of the region
    scores: Tensor  # (N,) probabilities


def _phrase_chunks(count: int, boxes: Tensor) -> list[slice]:
    """Runs of phrases whose logits fit in memory. There is one even for no phrases."""
    pairs = _CPU_PAIRS if boxes.is_cpu else _GPU_PAIRS
    step = max(pairs // max(boxes.shape[0] * boxes.shape[1], 1), _MIN_PHRASES)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def _by_image(images: Tensor, found: Selection, count: int) -> list[Selection]:
    """Deal a batch's detections out to its ``count`` images, keeping their order."""
    if count == 1:
        return [found]
    order = images.argsort(stable=True)
    lengths = images.bincount(minlength=count).tolist()
    phrases, regions, scores = (column[order].split(lengths) for column in found)
    return [Selection(*columns) for columns in zip(phrases, regions, scores, strict=True)]


def select_boxes(
    boxes: Tensor,
    logits_of: Callable[[slice], Tensor],
    phrase_count: int,
    nms_iou: float,
    threshold: float = 0.0,
    top_k: int | None = None,
) -> list[Selection]:
    """Cut and suppress for each phrase on its own, giving one selection an image.

    Args:
        boxes: (B, R, 4), shared by all phrases.
        logits_of: gives the logits (B, t, R) of a run of t phrases, with minus infinity at
            padding. All phrases' logits at once could take gigabytes.
        phrase_count: T.
        nms_iou: a box removes the lower ones that overlap it by more than this.
        threshold: the least probability.
        top_k: the most boxes a phrase; None keeps every survivor.
    """
    suppression = suppression_matrix(boxes, nms_iou)
    least_logit = torch.logit(torch.tensor(threshold, dtype=torch.float64)).item()

    chunks = []
    for rows in _phrase_chunks(phrase_count, boxes):
        logits = logits_of(rows)
        if threshold > 0:
            logits = logits.masked_fill(logits < least_logit, -torch.inf)
        kept_logits, kept_regions = nms_per_phrase(logits, suppression, top_k)  # (B, t, K)
        used = (kept_logits > -torch.inf).nonzero(as_tuple=True)
        image, phrase, _rank = used
        chunks.append((image, phrase + rows.start, kept_regions[used], kept_logits[used].sigmoid()))

    images, phrases, regions, scores = map(torch.cat, zip(*chunks, strict=True))
    return _by_image(images, Selection(phrases, regions, scores), len(boxes))
