"""RoI extractors with mmdet's signature. Shapes are named as in ``dbnet_mm.ops.roi``."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torchvision.ops import roi_align

from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.ops.roi import align_by_product, as_rois, max_pool_rois, pyramid_levels
from dbnet_mm.utils.errors import InputError

_SMALL_MAP_CELLS = 640  # up to here, one matrix product beats torchvision's kernels
_OFF_THE_MAP = -1e4


@MODELS.register_module()
class RoIPoolExtractor(nn.Module):
    """The paper's pooling: Fast R-CNN's maximum over whole cells of the map.

    Args:
        out_channels: of the maps.
        featmap_strides: of the maps to pool from, finest first.
        output_size: the side of a pooled region.
        finest_scale: with several maps, boxes of under twice this side use the finest.
    """

    def __init__(
        self,
        out_channels: int,
        featmap_strides: Sequence[int],
        output_size: int = 7,
        finest_scale: int = 56,
    ) -> None:
        super().__init__()
        self.out_channels, self.featmap_strides = out_channels, featmap_strides
        self.output_size, self.finest_scale = output_size, finest_scale

    @property
    def num_inputs(self) -> int:
        return len(self.featmap_strides)

    def pool(self, features: Tensor, rois: Tensor, stride: int) -> Tensor:
        """Pool from one map."""
        return max_pool_rois(features, rois, self.output_size, stride)

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None
    ) -> Tensor:
        """From maps (B, C, H, W) and RoIs (K, 5) to (K, C, S, S).

        ``roi_scale_factor`` enlarges each box about its centre, once its map is chosen.
        """
        levels = pyramid_levels(rois, self.num_inputs, self.finest_scale)
        if roi_scale_factor is not None:
            margin = (rois[:, 3:] - rois[:, 1:3]) * (roi_scale_factor - 1) / 2
            rois = torch.cat([rois[:, :1], rois[:, 1:3] - margin, rois[:, 3:] + margin], 1)
        if self.num_inputs == 1:
            return self.pool(feats[0], rois, self.featmap_strides[0])

        side = self.output_size
        pooled = feats[0].new_zeros(rois.shape[0], self.out_channels, side, side)
        for level, stride in enumerate(self.featmap_strides):
            if rois.is_cpu:
                members = (levels == level).nonzero()[:, 0]
                pooled[members] = self.pool(feats[level], rois[members], stride)
            else:  # counting the members would wait, so the others pool zeros from outside the map
                boxes = rois[:, 1:].where((levels == level)[:, None], _OFF_THE_MAP)
                pooled += self.pool(feats[level], torch.cat([rois[:, :1], boxes], 1), stride)
        return pooled


@MODELS.register_module()
class RoIAlignExtractor(RoIPoolExtractor):
    """RoIAlign, with the arguments of ``RoIPoolExtractor`` and these.

    Args:
        sampling_ratio: points sampled along each side of a bin; 0 adapts it to the box.
        aligned: take a pixel's centre to be at one half, as mmdet does by default.
    """

    def __init__(
        self,
        out_channels: int,
        featmap_strides: Sequence[int],
        output_size: int = 7,
        finest_scale: int = 56,
        sampling_ratio: int = 2,
        aligned: bool = True,
    ) -> None:
        super().__init__(out_channels, featmap_strides, output_size, finest_scale)
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def pool(self, features: Tensor, rois: Tensor, stride: int) -> Tensor:
        size = [self.output_size] * 2
        return roi_align(features, rois, size, 1 / stride, self.sampling_ratio, self.aligned)

    def is_faster_by_product(self, maps: Sequence[Tensor]) -> bool:
        if torch.onnx.is_in_onnx_export() or len(maps) > 1:
            return False
        height, width = maps[0].shape[2:]
        return self.aligned and self.sampling_ratio > 0 and height * width <= _SMALL_MAP_CELLS


def pool_boxes(extractor: nn.Module, maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
    """Run any RoI extractor on boxes (B, R, 4), giving (B * R, C, S, S) in the maps' dtype."""
    if isinstance(extractor, RoIAlignExtractor) and extractor.is_faster_by_product(maps):
        size, stride = extractor.output_size, extractor.featmap_strides[0]
        return align_by_product(maps[0], boxes, size, stride, extractor.sampling_ratio)
    if not boxes.is_cpu:
        extractor = _our_equal(extractor) or extractor
    # Extractors cast the boxes to the maps' dtype, and bfloat16 would turn 517.3 into 516.
    with full_precision(boxes.device):
        pooled = extractor([features.float() for features in maps], as_rois(boxes))
    return pooled.to(maps[0].dtype)


def _is_mmdets(extractor: Any) -> bool:
    """Asked without importing mmdet's models, which takes seconds."""
    kind = type(extractor)
    return kind.__name__ == "SingleRoIExtractor" and kind.__module__.startswith("mmdet.")


def _our_equal(extractor: Any) -> RoIAlignExtractor | None:
    """For mmdet's ``SingleRoIExtractor``, which branches on how many boxes a level has."""
    if not _is_mmdets(extractor):
        return None
    from mmcv.ops import RoIAlign

    layer = extractor.roi_layers[0]
    is_square = isinstance(layer, RoIAlign) and len(set(layer.output_size)) == 1
    if not is_square or layer.pool_mode != "avg":
        return None
    return RoIAlignExtractor(
        extractor.out_channels,
        extractor.featmap_strides,
        layer.output_size[0],
        extractor.finest_scale,
        layer.sampling_ratio,
        layer.aligned,
    )


def exportable(extractor: Any) -> nn.Module:
    """An equal extractor that ONNX can hold."""
    if (equal := _our_equal(extractor)) is None and _is_mmdets(extractor):
        raise InputError("A SingleRoIExtractor can be exported only with a square RoIAlign.")
    return equal or extractor
