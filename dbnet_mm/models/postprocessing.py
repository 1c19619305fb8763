"""From regions and classifiers to each phrase's boxes."""

from typing import NamedTuple

import torch
from torch import Tensor

from dbnet_mm.models.head import classify
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.ops.nms import nms_per_phrase, suppression_matrix

# Pairs scored at a time: few enough for the CPU's cache, enough to keep a GPU busy.
_CPU_PAIRS, _GPU_PAIRS = 1 << 19, 1 << 26


class Selection(NamedTuple):
    """One image's detections, ordered by phrase and then by falling score."""

    phrases: Tensor  # (N,) index of the phrase
    regions: Tensor  # (N,) index of the region
    scores: Tensor  # (N,) probabilities


def select_boxes(
    regions: Regions,
    classifiers: Classifiers,
    nms_iou: float,
    threshold: float = 0.0,
    top_k: int | None = None,
) -> list[Selection]:
    """Score, suppress and cut, for each phrase on its own. A bias of minus infinity is padding."""
    suppression = suppression_matrix(regions.boxes, nms_iou)
    floor = torch.logit(torch.tensor(threshold, dtype=torch.float64)).item()
    padding = torch.where(regions.valid, 0, -torch.inf)[:, None]
    pairs = _CPU_PAIRS if regions.valid.is_cpu else _GPU_PAIRS
    step = max(pairs // regions.valid.numel(), 256)

    found = []
    for start in range(0, max(classifiers.biases.shape[-1], 1), step):
        rows = slice(start, start + step)
        part = Classifiers(classifiers.weights[..., rows, :], classifiers.biases[..., rows])
        logits = classify(part, regions.features).add_(padding)
        if threshold > 0:
            logits.masked_fill_(logits < floor, -torch.inf)
        scores, index = nms_per_phrase(logits, suppression, top_k)
        kept = image, phrase, _ = (scores > -torch.inf).nonzero(as_tuple=True)
        found.append((image, phrase + start, index[kept], scores[kept].sigmoid()))
    image, *columns = map(torch.cat, zip(*found, strict=True))
    if len(found) > 1 and len(regions.boxes) > 1:
        order = image.argsort(stable=True)
        columns = [column[order] for column in columns]
    counts = image.bincount(minlength=len(regions.boxes)).tolist()
    return list(map(Selection, *(column.split(counts) for column in columns)))
