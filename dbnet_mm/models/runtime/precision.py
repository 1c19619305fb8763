"""Choosing between bfloat16 and float32."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn

from dbnet_mm.models.runtime import onednn

PRECISIONS = ("auto", "bf16", "fp32")


@cache
def gains_from_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return onednn.has_bfloat16_instructions(device)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and gains_from_bfloat16(device))


def autocast(precision: str, device: torch.device) -> AbstractContextManager:
    if uses_bfloat16(precision, device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()  # leaves an outer float16 autocast in force


def full_precision(device: torch.device) -> AbstractContextManager:
    """Within it, operations keep their inputs' dtype."""
    return torch.autocast(device.type, enabled=False)


def dot_products(weights: Tensor, features: Tensor) -> Tensor:
    """Each of (T, D) with each of (B, R, D), giving (B, T, R).

    The result is float32 whatever the inputs are: bfloat16 could not tell close scores apart.
    """
    with full_precision(features.device):
        is_bfloat16 = weights.dtype == features.dtype == torch.bfloat16
        is_inference = not torch.is_grad_enabled()
        if is_bfloat16 and is_inference and onednn.has_bfloat16_instructions(features.device):
            return onednn.product_in_two_passes(weights.expand(len(features), -1, -1), features.mT)
        return weights.float() @ features.float().mT


def store_in_precision(module: nn.Module, precision: str, device: torch.device) -> None:
    """Round, once, the weights that autocast would round on every call.

    The model can then no longer train, move or be saved. A module's ``float32_parts`` names the
    children that it runs outside autocast; ``packed_parts`` those whose linear layers are only
    ever called, and so may be replaced.
    """
    if uses_bfloat16(precision, device):
        _store_in_bfloat16(module, pack=False)


def _store_in_bfloat16(module: nn.Module, pack: bool) -> None:
    for name, child in module.named_children():
        if name in getattr(module, "float32_parts", ()):
            continue
        if not isinstance(child, nn.Linear | nn.Conv2d):
            _store_in_bfloat16(child, pack or name in getattr(module, "packed_parts", ()))
        elif pack and isinstance(child, nn.Linear) and onednn.can_pack(child):
            setattr(module, name, onednn.PackedLinear(child))
        else:
            child.bfloat16()
