"""Choosing the one region that stands for each annotated box. Shapes are as in ``dbnet_mm.ops``.

A detector that predicts sets gives many regions nearly the same box, and lets only one of them
score. Overlap alone would more often than not choose one of the silent twins.
"""

from typing import NamedTuple

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor
from torch.nn import functional as F

from dbnet_mm.models.structures import Regions, Truths
from dbnet_mm.ops.boxes import giou_loss, pairwise_iou, take
from dbnet_mm.ops.tensors import masked_mean

_ROUNDS = 3  # in which a box whose region was taken chooses again


class Matches(NamedTuple):
    """The best K regions of each annotated box."""

    regions: Tensor  # (B, G, K) best first
    valid: Tensor  # (B, G, K) False for padding, for crowds, and where too few regions fit

    def positives(self, truths: Truths, logits: Tensor) -> Tensor:
        """(B, T, R), like ``logits``: each box's phrase, paired with its best region."""
        pairs = truths.phrases * logits.shape[2] + self.regions[..., 0]
        counts = torch.zeros_like(logits).flatten(1)
        return counts.scatter_add_(1, pairs, self.valid[..., 0].to(counts)).view_as(logits) > 0


def _drop_contested(fit: Tensor, phrases: Tensor) -> Tensor:
    """Where boxes of one phrase choose the same region, strike it out for all but the best."""
    value, choice = fit.max(2)
    are_rivals = (choice[:, :, None] == choice[:, None]) & (phrases[:, :, None] == phrases[:, None])
    rank = value.argsort(dim=1, descending=True, stable=True).argsort(1)
    loses = (are_rivals & (rank[:, None] < rank[:, :, None])).any(2)
    return fit.scatter(2, choice[..., None], value.masked_fill(loses, -torch.inf)[..., None])


@TASK_UTILS.register_module()
class ScoreMatcher:
    """Matches by ``IoU + score_weight x log(probability)``, one to one within each phrase.

    Args:
        score_weight: 0 matches by overlap alone.
        least_share: a region needs this share of the best IoU that any has with the box.
        box_regions: so many regions of each box learn to fit it, since any of them may win.
        box_loss_weight: of the GIoU loss on those.
    """

    def __init__(
        self,
        score_weight: float = 0.15,
        least_share: float = 0.5,
        box_regions: int = 3,
        box_loss_weight: float = 2.0,
    ) -> None:
        self.score_weight, self.least_share = score_weight, least_share
        self.box_regions, self.box_loss_weight = box_regions, box_loss_weight

    @torch.no_grad()
    def match(self, regions: Regions, logits: Tensor, truths: Truths) -> Matches:
        """``logits`` are (B, T, R)."""
        usable = truths.objects.valid[..., None] & regions.valid[:, None]
        overlap = pairwise_iou(truths.boxes, regions.boxes) * usable
        is_near = (overlap > 0) & (overlap >= self.least_share * overlap.amax(2, keepdim=True))
        fit = overlap + self.score_weight * F.logsigmoid(take(logits, truths.phrases))
        fit = fit.where(is_near, -torch.inf)
        for _ in range(_ROUNDS):
            fit = _drop_contested(fit, truths.phrases)
        values, chosen = fit.topk(min(self.box_regions, fit.shape[2]))
        return Matches(chosen, values > -torch.inf)

    def box_loss(self, regions: Regions, matches: Matches, truths: Truths) -> Tensor:
        """The mean over annotated boxes of their regions' mean GIoU loss."""
        boxes = take(regions.boxes, matches.regions.flatten(1)).view(*matches.regions.shape, 4)
        errors = giou_loss(boxes, truths.boxes[:, :, None].expand_as(boxes))
        each = errors.where(matches.valid, 0).sum(2) / matches.valid.sum(2).clamp(min=1)
        return self.box_loss_weight * masked_mean(each, matches.valid[..., 0])
