"""Additions to a convolutional pathway that the paper does not have."""

import torch
from torch import Tensor, nn

from dbnet_mm.models.structures import Regions
from dbnet_mm.ops.boxes import Boxes, apply_deltas, box_deltas, pairwise_iou, take
from dbnet_mm.ops.tensors import masked_mean

_REFINE_IOU = 0.5
_UNITS = 0.1, 0.2  # of the offsets, as in Fast R-CNN


class ContextFusion(nn.Module):
    """Adds to a region's feature what its place and the whole image say about it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.region = nn.Linear(channels, channels)
        self.image = nn.Linear(channels, channels, bias=False)
        self.place = nn.Linear(7, channels, bias=False)
        self.out = nn.Linear(channels, channels, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, features: Tensor, whole: Tensor, boxes: Tensor, sizes: Tensor) -> Tensor:
        """``features`` (B, R, D) of ``boxes``, and ``whole`` (B, 1, D) of the image."""
        corners = boxes / sizes.repeat(1, 2)[:, None]
        sides = corners[..., 2:] - corners[..., :2]
        place = torch.cat([corners, sides, sides[..., :1] * sides[..., 1:]], -1) * 2 - 1
        hidden = self.region(features) + self.image(whole) + self.place(place)
        return features + self.out(hidden.relu())


class BoxRefiner(nn.Module):
    """Moves each box towards the object in it, whatever the phrase."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.regression = nn.Linear(channels, 4, bias=False)
        nn.init.zeros_(self.regression.weight)

    def forward(self, regions: Regions) -> Tensor:
        """The moved boxes (B, R, 4)."""
        return apply_deltas(regions.boxes, self.regression(regions.features).float(), _UNITS)

    def loss(self, regions: Regions, truths: Boxes) -> Tensor:
        """The mean L1 error of the offsets, over the regions that are near an annotated box."""
        overlaps = pairwise_iou(truths.xyxy, regions.boxes) * truths.valid[..., None]
        best, nearest = overlaps.max(1)
        near = (best >= _REFINE_IOU) & regions.valid
        targets = box_deltas(regions.boxes, take(truths.xyxy, nearest), near, _UNITS)
        error = (self.regression(regions.features).float() - targets).abs().mean(-1)
        return masked_mean(error, near)
