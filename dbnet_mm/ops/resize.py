"""Resizing as the pretrained towers expect it, in forms that also export to ONNX."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from dbnet_mm.ops.tensors import to_device


def _catmull_rom(distances: Tensor) -> Tensor:
    x = distances.abs()
    near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
    return torch.where(x < 1, near, far * (x < 2))


def _fixed_point_weights(source: int, target: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """(source, target) integer weights of an antialiased Catmull-Rom filter, and their unit."""
    cells = torch.arange(source, device=device).double()
    scale = (cells[-1] + 1) / target
    centres = (torch.arange(target, device=device).double() + 0.5) * scale
    weights = _catmull_rom((cells[:, None] + 0.5 - centres) / scale.clamp(min=1))
    weights = weights / weights.sum(0)
    units = to_device(torch.tensor([2.0**bits for bits in range(23)]), device).double()
    unit = (units * (weights.max() * units + 0.5 < 2**15)).max()  # the largest that fits int16
    return (weights.sign() * (weights.abs() * unit + 0.5).floor()).float(), unit.float()


def resize_bicubic(pixels: Tensor, shape: tuple[int, int], exact: bool = True) -> Tensor:
    """(B, C, H, W) uint8 to float32 of ``shape``, in whole numbers as ``transformers`` has them.

    Unless it must be ``exact``, a GPU takes a faster way that is a grey level off here and there.
    """
    takes_products = pixels.device.type not in ("cpu", "mps")  # Apple's MPS has no float64
    if torch.onnx.is_in_onnx_export() or (exact and takes_products):
        return resize_by_products(pixels, shape)
    if pixels.is_cpu:
        return F.interpolate(pixels, shape, mode="bicubic", antialias=True).float()
    for size in ((pixels.shape[2], shape[1]), shape):  # the 8-bit kernel rounds after each axis
        pixels = F.interpolate(pixels.float(), size, mode="bicubic", antialias=True)
        pixels = pixels.round_().clamp_(0, 255)
    return pixels


def resize_by_products(pixels: Tensor, shape: tuple[int, int]) -> Tensor:
    """The arithmetic of torch's 8-bit kernel, in operators that ONNX and GPUs have.

    A float resize differs by a grey level here and there, which moves OWL-ViT's scores by 0.003.
    """
    pixels = pixels.float()
    for target in shape[::-1]:
        weights, unit = _fixed_point_weights(pixels.shape[-1], target, pixels.device)
        pixels = (pixels @ weights / unit + 0.5).floor().clamp(0, 255).mT
    return pixels


def squash_corner(pixels: Tensor, sizes: Tensor, side: int) -> Tensor:
    """Resize each image's top left ``sizes`` (B, 2), as (width, height), to a square. Bicubic."""
    centres = torch.arange(side, device=pixels.device) + 0.5
    for extent in sizes[:, :, None, None].unbind(1):
        cells = torch.arange(pixels.shape[3], device=pixels.device)[:, None] + 0.5
        scale = extent / side
        weights = _catmull_rom((cells - centres * scale) / scale.clamp(min=1))
        weights = weights * (cells <= extent.clamp(min=1))
        weights = weights / weights.sum(1, keepdim=True)  # (B, cells, side)
        pixels = (pixels.flatten(1, 2) @ weights).unflatten(1, (pixels.shape[1], -1)).mT
    return pixels


def _blurred_bilinear_weights(source: int, target: int, device: torch.device) -> Tensor:
    """(source, target): a Gaussian blur with mirrored borders, then bilinear sampling."""
    cells = torch.arange(source, device=device).float()[:, None]
    last = cells[-1]
    scale = (last + 1) / target
    sigma = ((scale - 1) / 2).clamp(min=1e-3)
    centres = ((torch.arange(target, device=device) + 0.5) * scale - 0.5).clamp(min=0).minimum(last)

    def gaussian(distances: Tensor) -> Tensor:
        return (-0.5 * (distances / sigma) ** 2).exp() * (distances.abs() <= (3 * sigma).ceil())

    def blur_at(places: Tensor) -> Tensor:
        before, after = gaussian(cells + places), gaussian(2 * last - cells - places)
        weights = gaussian(cells - places) + before * (cells > 0) + after * (cells < last)
        return weights / weights.sum(0)

    lower = centres.floor()
    return blur_at(lower).lerp(blur_at((lower + 1).minimum(last)), centres - lower)


def resize_into_square(pixels: Tensor, side: int) -> Tensor:
    """OWLv2's resizing of (B, C, H, W) padded with zeros to a square, without the padded copy."""
    height, width = pixels.shape[2:]
    longer = cast(int, torch.sym_max(height, width))  # symbolic while it is exported
    weights = _blurred_bilinear_weights(longer, side, pixels.device)
    return weights.narrow(0, 0, height).T @ (pixels.float() @ weights.narrow(0, 0, width))
