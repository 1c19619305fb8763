"""8-bit bicubic resizing, as the processor in ``transformers`` does it."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _fixed_point_weights(source: int, target: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """(source, target) integer weights of an antialiased Catmull-Rom filter, and their unit."""
    cells = torch.arange(source, device=device).double()
    scale = (cells[-1] + 1) / target
    centres = (torch.arange(target, device=device).double() + 0.5) * scale
    x = ((cells[:, None] + 0.5 - centres) / scale.clamp(min=1)).abs()
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    weights = torch.where(x < 1, near, far * (x < 2))
    weights = weights / weights.sum(0)
    units = torch.tensor([2.0**bits for bits in range(23)], device=device).double()
    unit = (units * (weights.max() * units + 0.5 < 2**15)).max()  # the largest that fits int16
    return (weights.sign() * (weights.abs() * unit + 0.5).floor()).float(), unit.float()


def resize_bicubic(pixels: Tensor, shape: tuple[int, int]) -> Tensor:
    """(B, C, H, W) uint8 to float32 of ``shape``, holding whole numbers from 0 to 255."""
    if torch.onnx.is_in_onnx_export():
        return resize_by_products(pixels, shape)
    if pixels.is_cpu:
        return F.interpolate(pixels, shape, mode="bicubic", antialias=True).float()
    for size in ((pixels.shape[2], shape[1]), shape):  # the 8-bit kernel rounds after each axis
        pixels = F.interpolate(pixels.float(), size, mode="bicubic", antialias=True)
        pixels = pixels.round_().clamp_(0, 255)
    return pixels


def resize_by_products(pixels: Tensor, shape: tuple[int, int]) -> Tensor:
    """The arithmetic of torch's 8-bit kernel, in operators that ONNX has.

    A float resize differs by a grey level here and there, which moves OWL-ViT's scores by 0.003.
    """
    pixels = pixels.float()
    for target in shape[::-1]:
        weights, unit = _fixed_point_weights(pixels.shape[-1], target, pixels.device)
        pixels = (pixels @ weights / unit + 0.5).floor().clamp(0, 255).mT
    return pixels
