"""Faster bfloat16 on CPUs that have instructions for it.

This needs private parts of torch. Where a release lacks one, the plain operation is used.
"""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 512  # oneDNN chooses a layout by the expected size of the input


def _supports(extension: str) -> bool:
    """An extension of AVX-512. ``ATEN_CPU_CAPABILITY=avx2`` turns them all off."""
    is_supported = getattr(torch.cpu, f"_is_{extension}_supported", lambda: False)
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and is_supported()


def has_bfloat16_instructions(device: torch.device) -> bool:
    return (
        device.type == "cpu" and _supports("avx512_bf16") and torch.backends.mkldnn.is_available()
    )


def has_amx() -> bool:
    return _supports("amx_tile")


def can_pack(device: torch.device) -> bool:
    operators = "_reorder_linear_weight", "_linear_pointwise"
    has_operators = all(hasattr(torch.ops.mkldnn, name) for name in operators)
    return has_operators and has_bfloat16_instructions(device)


class PackedLinear(nn.Module):
    """Keeps its weight in oneDNN's layout. ``nn.Linear`` rearranges it on every call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.bfloat16()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        self.bias = None if layer.bias is None else layer.bias.bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            x.bfloat16(), self.weight, self.bias, "none", [], ""
        )


def product_in_two_passes(left: Tensor, right: Tensor) -> Tensor:
    """The float32 product of bfloat16 (B, N, K) and (B, K, M), in half the time of converting.

    A bfloat16 product sums in float32 and rounds once at the end. A second product, with the
    first subtracted before that rounding, recovers what was rounded off.
    """
    rounded = torch.bmm(left, right)
    return rounded.float().add_(torch.baddbmm(rounded, left, right, beta=-1))
