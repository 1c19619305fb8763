"""Labelling region-phrase pairs (the paper's Eq. 4-8)."""

import torch
from mmdet.registry import TASK_UTILS
from torch import Tensor

from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.models.structures import IGNORED, NEGATIVE, POSITIVE, PhraseBatch, Truths
from dbnet_mm.ops.boxes import Boxes, pairwise_coverage, pairwise_iou
from dbnet_mm.ops.tensors import to_device
from dbnet_mm.text.similarity import similar_pairs

_CROWD_COVERAGE = 0.5


def _largest_per_phrase(values: Tensor, mask: Tensor, phrases: Tensor, count: int) -> Tensor:
    """From (B, G, R) to (B, T, R): the maximum over each phrase's boxes in ``mask``, else 0."""
    result = values.new_zeros(len(values), count, values.shape[2])
    index = phrases[..., None].expand_as(values)
    return result.scatter_reduce_(1, index, values * mask[..., None], "amax")


@TASK_UTILS.register_module()
class RegionTextAssigner:
    """Marks each pair positive, negative or ignored.

    Let v be a region's largest IoU with a box annotated with the phrase. For one region::

        v     phrase
        0.95  duck is standing    positive
        0.48  torso of duck       ignored: v is in between
        0.07  torso of a duck     ignored: its text is like that of an overlapping phrase
        0.00  waterfall           negative

    Args:
        pos_iou_thr: positive from this v up.
        neg_iou_thr: uncertain above this v.
        similarity_thr: METEOR above which a phrase, own or outside, is ignored along with an
            uncertain one. None prunes by overlap only.
        positives_anchor: phrases like a positive one are ignored too, as in the code behind the
            paper's numbers. False is Eq. 7 to the letter.
        prune: False makes every pair that is not positive a negative.
    """

    def __init__(
        self,
        pos_iou_thr: float = 0.9,
        neg_iou_thr: float = 0.1,
        similarity_thr: float | None = 0.3,
        positives_anchor: bool = True,
        prune: bool = True,
    ) -> None:
        self.pos_iou_thr, self.neg_iou_thr = pos_iou_thr, neg_iou_thr
        self.similarity_thr, self.positives_anchor = similarity_thr, positives_anchor
        self.prune = prune

    def similar(self, phrases: PhraseBatch) -> Tensor:
        """(A, T): which of the batch's A own phrases are like which phrases that they meet."""
        if phrases.similar is not None:
            return phrases.similar
        own, chosen = phrases.own.float(), (phrases.own | phrases.outside).float()
        anchors = int(phrases.own.any(0).sum())
        if self.similarity_thr is None:
            return torch.zeros(anchors, len(phrases.texts), dtype=torch.bool)
        wanted = (own[:, :anchors].T @ chosen > 0).numpy()
        return torch.from_numpy(similar_pairs(phrases.texts, wanted, self.similarity_thr))

    @torch.no_grad()
    def assign(
        self, regions: Boxes, truths: Truths, phrases: PhraseBatch, matched: Tensor | None = None
    ) -> Tensor:
        """Labels (B, T, R). Padding, and phrases not chosen for an image, are ignored.

        ``matched`` (B, T, R) gives the positives, where a matcher has chosen them.
        """
        device, count = regions.xyxy.device, len(phrases.texts)
        overlaps = pairwise_iou(truths.boxes, regions.xyxy)
        overlap = _largest_per_phrase(overlaps, truths.objects.valid, truths.phrases, count)
        positive = overlap >= self.pos_iou_thr if matched is None else matched

        coverage = pairwise_coverage(truths.boxes, regions.xyxy)
        crowds = truths.valid & truths.crowd
        ignored = _largest_per_phrase(coverage, crowds, truths.phrases, count) > _CROWD_COVERAGE
        if self.prune:
            uncertain = overlap > self.neg_iou_thr
            anchors = uncertain if self.positives_anchor else uncertain & ~positive
            similar = to_device(self.similar(phrases), device).float()
            with full_precision(device):
                ignored |= uncertain | (similar.T @ anchors[:, : len(similar)].float() > 0)

        chosen = to_device(phrases.own | phrases.outside, device)
        labels = torch.full_like(positive, NEGATIVE, dtype=torch.int8)
        labels.masked_fill_(ignored, IGNORED).masked_fill_(positive, POSITIVE)
        return labels.masked_fill_(~(chosen[:, :, None] & regions.valid[:, None]), IGNORED)
