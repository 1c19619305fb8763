"""Pooling a feature map over boxes.

A "RoI" is a row (image index, x1, y1, x2, y2), as in mmdet and torchvision. K counts them, and S
is the side of a pooled region.
"""

import torch
from torch import Tensor
from torchvision.ops import roi_pool


def as_rois(boxes: Tensor) -> Tensor:
    """From boxes (B, R, 4) to RoIs (B * R, 5)."""
    index = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)
    return torch.cat([index[:, None, None].expand_as(boxes[..., :1]), boxes], -1).flatten(0, 1)


def max_pool_rois(features: Tensor, rois: Tensor, size: int, stride: int) -> Tensor:
    """Fast R-CNN's quantized pooling: (B, C, H, W) and (K, 5) give (K, C, S, S)."""
    # The op wants the last pixel inside the box, where our boxes end just past it.
    last_pixel = (rois[:, 3:] - 1).maximum(rois[:, 1:3])
    return roi_pool(features, torch.cat([rois[:, :3], last_pixel], 1), [size, size], 1 / stride)


def pyramid_levels(rois: Tensor, levels: int, finest_scale: float) -> Tensor:
    """(K,): the map that each RoI is pooled from, one coarser for each doubling of its side."""
    side = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
    return torch.log2(side / finest_scale + 1e-6).floor().clamp(0, levels - 1).long()


def _bin_weights(start: Tensor, end: Tensor, bins: int, samples: int, cells: int) -> Tensor:
    """(B, R, bins, cells): how much each cell of one axis adds to each bin."""
    steps = (torch.arange(bins * samples, device=start.device) + 0.5) / (bins * samples)
    points = start[..., None] + (end - start)[..., None] * steps - 0.5
    distance = points.clamp(0, cells - 1)[..., None] - torch.arange(cells, device=start.device)
    inside = (points >= -1) & (points <= cells)
    weights = (1 - distance.abs()).clamp(min=0) * inside[..., None]
    return weights.unflatten(2, (bins, samples)).mean(3)


def align_by_product(
    features: Tensor, boxes: Tensor, size: int, stride: int, samples: int
) -> Tensor:
    """RoIAlign as one matrix product: (B, C, H, W) and (B, R, 4) give (B * R, C, S, S).

    Each bin is a weighted sum of the map's cells. On a small map it is faster to weigh them all
    than to look up the few that count.
    """
    channels, height, width = features.shape[1:]
    x1, y1, x2, y2 = (boxes / stride).unbind(-1)
    rows = _bin_weights(y1, y2, size, samples, height).to(features.dtype)
    columns = _bin_weights(x1, x2, size, samples, width).to(features.dtype)
    weights = rows[:, :, :, None, :, None] * columns[:, :, None, :, None, :]  # (B, R, S, S, H, W)
    pooled = weights.reshape(len(boxes), -1, height * width) @ features.flatten(2).mT
    return pooled.reshape(-1, size, size, channels).permute(0, 3, 1, 2)
