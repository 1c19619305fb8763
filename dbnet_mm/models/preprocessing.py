"""Resizing and normalizing. It is part of the model, so it runs on its device and exports."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseDataPreprocessor
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.structures import ImageBatch
from dbnet_mm.ops.resize import resize_bicubic, resize_into_square
from dbnet_mm.ops.tensors import to_device


class BatchOnHost(BaseDataPreprocessor):
    """mmengine's would upload each tensor of each sample, and wait for each.

    The detector joins them first, and uploads them in the background.
    """

    def forward(self, data: dict, training: bool = False) -> dict:
        return data


@MODELS.register_module()
class ImagePreprocessor(nn.Module):
    """From (3, H, W) uint8 RGB images of any size to a network's input.

    Args:
        short_side: the aspect is kept and the short side gets this length ...
        long_side: ... unless the long side would pass this one.
        square: stretch to ``short_side`` on both sides instead, whatever a pipeline did.
        interpolation: 'bilinear' in floats, or 'bicubic' in 8 bits as Pillow does it.
        antialias: filter before shrinking. The paper does not.
        mean, std: of the network's channels, on the scale 0 to 255.
        bgr: the network takes blue first.
        size_divisor: pad each image to a multiple of this.
    """

    mean: Tensor
    std: Tensor
    colours: Tensor

    def __init__(
        self,
        short_side: int = 600,
        long_side: int = 1000,
        square: bool = False,
        interpolation: str = "bilinear",
        antialias: bool = True,
        mean: Sequence[float] = (123.675, 116.28, 103.53),
        std: Sequence[float] = (58.395, 57.12, 57.375),
        bgr: bool = False,
        size_divisor: int = 16,
    ) -> None:
        super().__init__()
        self.short_side, self.long_side, self.square = short_side, long_side, square
        self.interpolation, self.antialias = interpolation, antialias
        self.bgr, self.size_divisor = bgr, size_divisor
        self.is_exact = True  # the same pixels on any device, which only float32 can appreciate
        self.register_buffer("mean", torch.tensor(mean).float().view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).float().view(3, 1, 1), persistent=False)
        colours = torch.cat([self.std.flatten().diag(), self.mean.view(3, 1)], 1)
        self.register_buffer("colours", colours.flip(0) if bgr else colours, persistent=False)

    def resized_shape(self, image: Tensor, resize: bool = True) -> tuple[int, int]:
        """Height and width. A square input has its size even where a pipeline chose another."""
        if self.square:
            return self.short_side, self.short_side
        height, width = image.shape[1:]
        if not resize:
            return height, width
        short, long = torch.sym_min(height, width), torch.sym_max(height, width)

        def scaled(side: int) -> Any:  # rounds in integers, so an exported graph agrees
            by_short = (2 * side * self.short_side + short) // (2 * short)
            by_long = (2 * side * self.long_side + long) // (2 * long)
            return torch.sym_max(torch.sym_min(by_short, by_long), 1)

        return scaled(height), scaled(width)

    def padded_shape(self, image: Tensor, resize: bool = True) -> tuple[int, int]:
        step = self.size_divisor
        height, width = self.resized_shape(image, resize)
        return (height + step - 1) // step * step, (width + step - 1) // step * step

    def _resize(self, image: Tensor, shape: tuple[int, int]) -> Tensor:
        # A batch of one keeps the channels-last strides that the fast kernels need.
        pixels = image.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
        if self.interpolation == "bicubic":
            return resize_bicubic(pixels, shape, self.is_exact)
        return F.interpolate(
            pixels.float(), shape, mode=self.interpolation, antialias=self.antialias
        )

    def _normalize(self, pixels: Tensor) -> Tensor:
        return ((pixels.flip(1) if self.bgr else pixels) - self.mean).div_(self.std)

    def forward(self, images: Sequence[Tensor], resize: bool = True) -> ImageBatch:
        """Pads to the largest image; for results independent of the batch, pass one shape."""
        shapes = tuple(self.padded_shape(image, resize) for image in images)
        heights, widths = zip(*shapes, strict=True)
        padded, sides = [], []
        for image in images:
            height, width = self.resized_shape(image, resize)
            pixels = self._normalize(self._resize(image, (height, width)))
            padded.append(F.pad(pixels, (0, max(widths) - width, 0, max(heights) - height)))
            sides.append([width, height, image.shape[2], image.shape[1]])
        pixels = torch.cat(padded).contiguous(memory_format=torch.channels_last)
        sizes, original_sizes = to_device(torch.tensor(sides), pixels.device).float().chunk(2, 1)
        scales = (sizes / original_sizes).repeat(1, 2)[:, None]
        return ImageBatch(pixels, sizes, scales, self.colours, shapes)


@MODELS.register_module()
class PaddedSquarePreprocessor(ImagePreprocessor):
    """OWLv2's: pad below or to the right with black, up to a square, and resize to ``side``."""

    def __init__(self, side: int, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__(side, square=True, mean=mean, std=std, size_divisor=1)

    def _resize(self, image: Tensor, shape: tuple[int, int]) -> Tensor:
        return resize_into_square(image[None], self.short_side)

    def forward(self, images: Sequence[Tensor], resize: bool = True) -> ImageBatch:
        batch = super().forward(images, resize)
        scales = batch.scales.amin(2, keepdim=True).expand_as(batch.scales)  # the long side's
        return batch._replace(sizes=batch.sizes * (scales / batch.scales)[:, 0, :2], scales=scales)
