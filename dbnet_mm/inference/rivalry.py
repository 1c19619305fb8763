"""Letting phrases compete for an object, on request. Otherwise no phrase affects another.

Each function takes one image's selection, which has been through NMS, and its boxes (R, 4). Boxes
that overlap by more than ``nms_iou`` count as one object, as they do in NMS.
"""

import torch
from torch import Tensor
from torchvision.ops import nms

from dbnet_mm.models.postprocessing import Selection
from dbnet_mm.ops.boxes import pairwise_iou


def _rows(found: Selection, rows: Tensor) -> Selection:
    return Selection(*(column[rows] for column in found))


def drop_outscored(found: Selection, boxes: Tensor, rival: Tensor, nms_iou: float) -> Selection:
    """Drop the objects that fit another phrase better. ``rival`` (R,) is that phrase's score."""
    regions, places = found.regions.unique(return_inverse=True)
    is_same_object = pairwise_iou(boxes[regions], boxes) > nms_iou
    best_rival = (is_same_object * rival).amax(1).maximum(rival[regions])
    return _rows(found, found.scores >= best_rival[places])


def keep_best_phrase(found: Selection, boxes: Tensor, nms_iou: float) -> Selection:
    """Give each object its best phrase only. In a tie the earlier phrase wins."""
    order = found.scores.argsort(descending=True, stable=True)
    # Only a region's best phrase can win, which leaves NMS at most R boxes.
    ranks = torch.arange(len(order), device=order.device)
    best_rank = ranks.new_full((len(boxes),), len(order))
    best_rank.scatter_reduce_(0, found.regions[order], ranks, "amin")
    best_rank = best_rank[best_rank < len(order)]
    contenders = order[best_rank]
    winners = nms(boxes[found.regions[contenders]], -best_rank.float(), nms_iou)
    return _rows(found, contenders[winners].sort().values)


def keep_top_k(found: Selection, top_k: int) -> Selection:
    """The best ``top_k`` of each phrase."""
    first_of_phrase = torch.searchsorted(found.phrases, found.phrases)
    places = torch.arange(len(found.phrases), device=found.phrases.device) - first_of_phrase
    return _rows(found, places < top_k)
