"""Pooling a feature map over boxes."""

import torch
from torch import Tensor
from torchvision.ops import roi_align, roi_pool

_SAMPLES = 2  # RoIAlign's sample points per bin and axis
_DENSE_CELLS = 640  # up to this many cells, one matrix product beats torchvision's kernels


def _with_image_index(boxes: Tensor) -> Tensor:
    index = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)
    return torch.cat([index[:, None, None].expand_as(boxes[..., :1]), boxes], -1).flatten(0, 1)


def max_pool_regions(features: Tensor, boxes: Tensor, size: int, stride: int) -> Tensor:
    """Fast R-CNN's quantized pooling: (B, C, H, W) and (B, R, 4) give (B * R, C, size, size)."""
    # The op takes the last pixel inside the box, and a box's dtype follows the features'.
    inclusive = torch.cat([boxes[..., :2], (boxes[..., 2:] - 1).maximum(boxes[..., :2])], -1)
    with torch.autocast(features.device.type, enabled=False):
        pooled = roi_pool(features.float(), _with_image_index(inclusive), [size, size], 1 / stride)
    return pooled.to(features.dtype)


def _bin_weights(start: Tensor, end: Tensor, bins: int, cells: int) -> Tensor:
    """(B, R, bins, cells): how much each cell of one axis adds to each bin."""
    steps = (torch.arange(bins * _SAMPLES, device=start.device) + 0.5) / (bins * _SAMPLES)
    points = start[..., None] + (end - start)[..., None] * steps - 0.5
    distance = points.clamp(0, cells - 1)[..., None] - torch.arange(cells, device=start.device)
    inside = (points >= -1) & (points <= cells)
    weights = (1 - distance.abs()).clamp(min=0) * inside[..., None]
    return weights.unflatten(2, (bins, _SAMPLES)).mean(3)


def align_regions(features: Tensor, boxes: Tensor, size: int, stride: int) -> Tensor:
    """RoIAlign, with the shapes of :func:`max_pool_regions`."""
    channels, height, width = features.shape[1:]
    if torch.onnx.is_in_onnx_export() or height * width > _DENSE_CELLS:
        with torch.autocast(features.device.type, enabled=False):
            rois = _with_image_index(boxes)
            pooled = roi_align(features.float(), rois, [size, size], 1 / stride, _SAMPLES, True)
        return pooled.to(features.dtype)
    x1, y1, x2, y2 = (boxes / stride).unbind(-1)
    rows = _bin_weights(y1, y2, size, height).to(features.dtype)
    columns = _bin_weights(x1, x2, size, width).to(features.dtype)
    weights = rows[:, :, :, None, :, None] * columns[:, :, None, :, None, :]
    pooled = weights.reshape(len(boxes), -1, height * width) @ features.flatten(2).mT
    return pooled.reshape(-1, size, size, channels).permute(0, 3, 1, 2)
