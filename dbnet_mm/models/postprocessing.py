"""From logits to each phrase's boxes. Shapes are named as in ``dbnet_mm.ops``."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dbnet_mm.ops.nms import nms_per_phrase, suppression_matrix
from dbnet_mm.ops.tensors import to_host

PAPER_NMS_IOU = 0.3
DETECT_NMS_IOU = 0.5  # keeps objects that overlap, such as a cow behind its calf

# Pairs scored at a time: few enough for the CPU's cache, enough to keep a GPU busy.
_CPU_PAIRS, _GPU_PAIRS = 1 << 19, 1 << 27
_MIN_PHRASES = 256
_LIKELY_ABOVE_THRESHOLD, _LIKELY_SURVIVORS = 16, 96  # boxes of a phrase

# Gives the logits (B, t, R) of a run of t phrases, with minus infinity at padding. All phrases'
# logits at once could take gigabytes.
LogitsOf = Callable[[slice], Tensor]


class Cut(NamedTuple):
    """Which of a phrase's boxes to keep."""

    nms_iou: float  # a box removes the lower ones that overlap it by more than this
    threshold: float = 0.0  # the least probability
    top_k: int | None = None  # the most boxes a phrase; None keeps every survivor


class Selection(NamedTuple):
    """One image's N detections, on the CPU, ordered by phrase and then by falling score."""

    phrases: Tensor  # (N,) index of the phrase
    regions: Tensor  # (N,) index of the region
    scores: Tensor  # (N,) probabilities


def _phrase_chunks(count: int, boxes: Tensor) -> list[slice]:
    """Runs of phrases whose logits fit in memory. There is one even for no phrases."""
    pairs = _CPU_PAIRS if boxes.is_cpu else _GPU_PAIRS
    step = max(pairs // max(boxes.shape[0] * boxes.shape[1], 1), _MIN_PHRASES)
    return [slice(start, start + step) for start in range(0, max(count, 1), step)]


def _used_places(is_used: Tensor, most: int) -> tuple[Tensor, ...]:
    """The three indices of each True in (B, t, K). A GPU gives ``most``, as counting would wait."""
    if is_used.is_cpu:
        return is_used.nonzero().unbind(1)
    wanted = torch.arange(1, most + 1, device=is_used.device)
    flat = torch.searchsorted(is_used.flatten().cumsum(0), wanted).clamp(max=is_used.numel() - 1)
    _, phrases, ranks = is_used.shape
    return flat // (phrases * ranks), flat // ranks % phrases, flat % ranks


def _survivors(logits: Tensor, suppression: Tensor, cut: Cut, first_phrase: int) -> list[Tensor]:
    """Each image's number of detections (B,), then their phrases, regions and scores by image.

    On a GPU those three may run on past the detections.
    """
    if cut.threshold > 0:
        least_logit = torch.logit(torch.tensor(cut.threshold, dtype=torch.float64)).item()
        logits = logits.masked_fill(logits < least_logit, -torch.inf)
    likely = _LIKELY_ABOVE_THRESHOLD if cut.threshold > 0 else _LIKELY_SURVIVORS
    kept_logits, kept_regions, most = nms_per_phrase(logits, suppression, cut.top_k, likely)
    is_used = kept_logits > -torch.inf  # (B, t, K)
    used = _used_places(is_used, most)
    counts = is_used.sum((1, 2))
    return [counts, used[1] + first_phrase, kept_regions[used], kept_logits[used].sigmoid()]


def _by_image(chunks: Sequence[Sequence[Tensor]]) -> list[Selection]:
    """Join what :func:`_survivors` gave for each run of phrases."""
    pieces = []
    for counts, *columns in chunks:
        lengths = counts.tolist()
        pieces.append(zip(*(c[: sum(lengths)].split(lengths) for c in columns), strict=True))
    return [Selection(*map(torch.cat, zip(*own, strict=True))) for own in zip(*pieces, strict=True)]


def select_by_cuts(
    boxes: Tensor, logits_of: LogitsOf, phrase_count: int, cuts: Sequence[Cut]
) -> tuple[Tensor, list[list[Selection]]]:
    """Cut and suppress for each phrase on its own. All phrases share the ``boxes`` (B, R, 4).

    Returns:
        The boxes on the CPU and, for each cut, one selection an image. They come in one copy.
    """
    suppressions = [suppression_matrix(boxes, cut.nms_iou) for cut in cuts]
    columns = []
    for rows in _phrase_chunks(phrase_count, boxes):
        logits = logits_of(rows)
        for cut, suppression in zip(cuts, suppressions, strict=True):
            columns += _survivors(logits, suppression, cut, rows.start)
    boxes, *columns = to_host([boxes, *columns])
    chunks = [columns[start : start + 4] for start in range(0, len(columns), 4)]
    return boxes, [_by_image(chunks[number :: len(cuts)]) for number in range(len(cuts))]
