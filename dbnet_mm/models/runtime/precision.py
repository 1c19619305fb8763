"""Choosing between bfloat16 and float32."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn

PRECISIONS = ("auto", "bf16", "fp32")


def is_fast_cpu(device: torch.device) -> bool:
    """Whether oneDNN can use bfloat16 instructions on it."""
    has_instructions = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return has_instructions and torch.backends.mkldnn.is_available()


@cache
def gains_from_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return is_fast_cpu(device)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and gains_from_bfloat16(device))


def autocast(precision: str, device: torch.device) -> AbstractContextManager:
    if uses_bfloat16(precision, device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()  # leaves an outer float16 autocast in force


def full_precision(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False)


class _PackedLinear(nn.Module):
    """Keeps its weight in oneDNN's layout. ``nn.Linear`` rearranges it on every CPU call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.bfloat16(), 512)
        self.bias = None if layer.bias is None else layer.bias.bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(
            x.bfloat16(), self.weight, self.bias, "none", [], ""
        )


def store_in_bfloat16(module: nn.Module, pack: bool = False) -> None:
    """Round the weights that autocast would round on every call.

    The model can then no longer train, move or be saved. A module's ``float32_parts`` names the
    children that it runs outside autocast; ``packed_parts`` those whose linear layers are only
    ever called, and so may be replaced.
    """
    for name, child in module.named_children():
        if name in getattr(module, "float32_parts", ()):
            continue
        if not isinstance(child, nn.Linear | nn.Conv2d):
            store_in_bfloat16(child, pack or name in getattr(module, "packed_parts", ()))
        elif pack and isinstance(child, nn.Linear) and is_fast_cpu(child.weight.device):
            setattr(module, name, _PackedLinear(child))
        else:
            child.bfloat16()
