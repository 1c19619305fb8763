"""Linear layers in 8-bit integers, which an x86 CPU multiplies twice as fast as floats.

Each row of the input is rounded on a scale of its own, so no token, photo or phrase depends on
another. That also keeps a few very large tokens from coarsening the rest.

Shapes: M rows, K input channels, N output channels.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

_LARGEST = 127
_STEPS = 254  # of an input's 255; its zero is moved to a whole step, which takes the last
_TINY = 1e-20  # the scale of a row of zeros
_ROWS_AT_A_TIME = 256  # of a weight, so that its conversion stays in the processor's cache
_NO_FRACTION = 1.5 * 2**23  # near it, a float32 is a whole number, and its last byte counts in ones
_POINTWISE = [1, 1], [0, 0], [1, 1], 1  # stride, padding, dilation, groups


def has_kernels(device: torch.device) -> bool:
    """Whether oneDNN has fast 8-bit products here."""
    has_operators = all(hasattr(torch.ops.onednn, f"qconv_{n}") for n in ("prepack", "pointwise"))
    is_modern_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and is_modern_x86 and has_operators


def _round_to_bytes(x: Tensor, offset: Tensor | float, dtype: torch.dtype) -> Tensor:
    """``(x + offset).round().to(dtype)``, several times faster. It writes over ``x``."""
    return x.add_(offset + _NO_FRACTION).view(torch.int32).to(dtype)


class RoundedWeight(NamedTuple):
    integers: Tensor  # (N, K) int8
    scales: Tensor  # (N,)
    sums: Tensor  # (N,) of each row's integers, times its scale


def round_weight(weight: Tensor) -> RoundedWeight:
    """A linear layer's weight (N, K) in 8 bits, with a scale for each row.

    AVX2 adds the products of two neighbouring channels in 16 bits, where they could overflow. They
    cannot if no two neighbours sum to more than 128, which costs less than giving up a bit.
    """
    parts = []
    for rows in weight.detach().split(_ROWS_AT_A_TIME):
        pairs = rows[:, :-1] + rows[:, 1:]
        extremes = torch.stack([rows.amax(1), -rows.amin(1), pairs.amax(1), -pairs.amin(1)])
        scales = (extremes.amax(0) / _LARGEST).clamp(min=_TINY)
        steps = (rows / scales[:, None]).round_()
        sums = steps.sum(1) * scales
        parts.append((_round_to_bytes(steps, 0, torch.int8), scales, sums))
    return RoundedWeight(*map(torch.cat, zip(*parts, strict=True)))


class Int8Linear(nn.Module, ABC):
    """Stands in for a linear layer. A subclass supplies one library's integer product."""

    scales: Tensor
    sums: Tensor
    bias: Tensor

    def __init__(self, weight: RoundedWeight, bias: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("scales", weight.scales.clone())  # not views of a mapped file
        self.register_buffer("sums", weight.sums.clone())
        self.register_buffer("bias", 0 * weight.scales if bias is None else bias.detach())
        self.keep(weight.integers)

    @abstractmethod
    def keep(self, integers: Tensor) -> None:
        """Hold the weight (N, K) as :meth:`product` needs it."""

    @abstractmethod
    def product(self, steps: Tensor, zero: Tensor) -> Tensor:
        """Round ``steps`` (M, K) + ``zero`` (M, 1) to bytes, and multiply by the scaled weight."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2).float()
        low, high = rows.amin(1, keepdim=True).clamp(max=0), rows.amax(1, keepdim=True).clamp(min=0)
        scale = ((high - low) / _STEPS).clamp(min=_TINY)
        zero = (-low / scale).ceil()
        y = self.product(rows * (1 / scale), zero)
        y = y.addcmul_(zero, self.sums, value=-1).mul_(scale).add_(self.bias)
        return y.unflatten(0, x.shape[:-1])


class OneDnnLinear(Int8Linear):
    """Runs as a 1x1 convolution, which in oneDNN is a tenth faster than its matrix product."""

    def keep(self, integers: Tensor) -> None:
        self._no_zeros = torch.zeros(len(integers), dtype=torch.int64)
        self._packed = torch.ops.onednn.qconv_prepack(
            integers[:, :, None, None], self.scales, 1.0, 0, *_POINTWISE, None
        )

    def product(self, steps: Tensor, zero: Tensor) -> Tensor:
        return self.multiply(_round_to_bytes(steps, zero, torch.uint8))

    def multiply(self, integers: Tensor) -> Tensor:
        line = integers[None, None].permute(0, 3, 1, 2)  # an image of 1 x M, channels last
        weight = self._packed, self.scales, self._no_zeros
        y = torch.ops.onednn.qconv_pointwise(
            line, 1.0, 0, *weight, None, *_POINTWISE, 1.0, 0, torch.float32, "none", [], ""
        )
        return y[0, :, 0].T
