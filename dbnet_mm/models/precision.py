"""Choosing between bfloat16 and float32."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import nn

PRECISIONS = ("auto", "bf16", "fp32")


@cache
def gains_from_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and gains_from_bfloat16(device))


def autocast(precision: str, device: torch.device) -> AbstractContextManager:
    if uses_bfloat16(precision, device):
        return torch.autocast(device.type, torch.bfloat16)
    return nullcontext()  # leaves an outer float16 autocast in force


def full_precision(device: torch.device) -> AbstractContextManager:
    return torch.autocast(device.type, enabled=False)


def store_in_bfloat16(module: nn.Module) -> None:
    """Round the weights that autocast would round on every call. The model can no longer train.

    A module's ``float32_parts`` names the children that it runs outside autocast.
    """
    if isinstance(module, nn.Linear | nn.Conv2d):
        module.bfloat16()
    for name, child in module.named_children():
        if name not in getattr(module, "float32_parts", ()):
            store_in_bfloat16(child)
