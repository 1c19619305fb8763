"""Resizing and normalizing. It is part of the model, so it runs on its device and exports."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.structures import ImageBatch
from dbnet_mm.ops.resize import resize_bicubic


@MODELS.register_module()
class ImagePreprocessor(nn.Module):
    """From (3, H, W) uint8 RGB images of any size to a network's input.

    Args:
        short_side: the aspect is kept and the short side gets this length ...
        long_side: ... unless the long side would pass this one.
        square: stretch to ``short_side`` on both sides instead.
        interpolation: 'bilinear' in floats, or 'bicubic' in 8 bits as Pillow does it.
        antialias: filter before shrinking. The paper does not.
        mean, std: of the network's channels, on the scale 0 to 255.
        bgr: the network takes blue first.
        size_divisor: pad each image to a multiple of this.
    """

    mean: Tensor
    std: Tensor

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
        self.register_buffer("mean", torch.tensor(mean).float().view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).float().view(3, 1, 1), persistent=False)

    def resized_shape(self, image: Tensor) -> tuple[int, int]:
        if self.square:
            return self.short_side, self.short_side
        height, width = image.shape[1:]
        short, long = torch.sym_min(height, width), torch.sym_max(height, width)

        def scaled(side: int) -> Any:  # rounds in integers, so an exported graph agrees
            by_short = (2 * side * self.short_side + short) // (2 * short)
            by_long = (2 * side * self.long_side + long) // (2 * long)
            return torch.sym_max(torch.sym_min(by_short, by_long), 1)

        return scaled(height), scaled(width)

    def padded_shape(self, image: Tensor) -> tuple[int, ...]:
        step = self.size_divisor
        return tuple((side + step - 1) // step * step for side in self.resized_shape(image))

    def _resize(self, image: Tensor, shape: tuple[int, int]) -> Tensor:
        # A batch of one keeps the channels-last strides that the fast kernels need.
        pixels = image.permute(1, 2, 0)[None].permute(0, 3, 1, 2)
        if self.interpolation == "bicubic":
            return resize_bicubic(pixels, shape)
        return F.interpolate(
            pixels.float(), shape, mode=self.interpolation, antialias=self.antialias
        )

    def forward(self, images: Sequence[Tensor]) -> ImageBatch:
        """Pads to the largest image; for results independent of the batch, pass one shape."""
        shapes = [self.resized_shape(image) for image in images]
        height, width = map(max, zip(*map(self.padded_shape, images), strict=True))
        padded = []
        for image, (h, w) in zip(images, shapes, strict=True):
            pixels = self._resize(image, (h, w))
            pixels = ((pixels.flip(1) if self.bgr else pixels) - self.mean).div_(self.std)
            padded.append(F.pad(pixels, (0, width - w, 0, height - h)))
        pixels = torch.cat(padded).contiguous(memory_format=torch.channels_last)
        sides = [
            [w, h, im.shape[2], im.shape[1]] for im, (h, w) in zip(images, shapes, strict=True)
        ]
        sizes, originals = (
            torch.tensor(sides).to(pixels.device, non_blocking=True).float().chunk(2, 1)
        )
        return ImageBatch(pixels, sizes, (sizes / originals).repeat(1, 2)[:, None])
