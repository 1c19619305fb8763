"""Choosing among float32, bfloat16 and 8-bit integers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor, nn

from dbnet_mm.models.runtime import int8, onednn, winograd
from dbnet_mm.models.runtime.rounded_weights import rounded_weights
from dbnet_mm.utils.heap import reuse_large_blocks, reuse_medium_blocks

PRECISIONS = ("auto", "bf16", "fp32")


@cache
def gains_from_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return onednn.has_bfloat16_instructions(device)


def uses_bfloat16(precision: str, device: torch.device) -> bool:
    return precision == "bf16" or (precision == "auto" and gains_from_bfloat16(device))


def uses_int8(precision: str, device: torch.device) -> bool:
    """For the linear layers of pretrained towers that do not train.

    With AMX, bfloat16 products are so fast that rounding each input would cost more than it saves.
    """
    return precision == "auto" and int8.has_kernels(device) and not onednn.has_amx()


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


def store_in_precision(
    module: nn.Module, precision: str, device: torch.device, allows_8_bits: bool = True
) -> None:
    """Put the weights, once, in the form in which ``device`` computes fastest at ``precision``.

    The model can then no longer train, move or be saved. A module's ``float32_parts`` names the
    children that it runs outside autocast; ``packed_parts`` those whose linear layers are only
    ever called, and so may be replaced.
    """
    wide_convs = list(filter(winograd.fits, module.modules())) if device.type == "cpu" else []
    if wide_convs:  # their first feature maps can be of over 100 MB
        reuse_large_blocks(1 << 30)
    else:
        reuse_medium_blocks()
    if allows_8_bits and uses_int8(precision, device):
        store_in_8_bits(module, int8.OneDnnLinear)
    if uses_bfloat16(precision, device):
        for owner, layers in _replaceable_layers(module) if onednn.can_pack(device) else ():
            for name, layer in layers.items():
                owner.set_submodule(name, onednn.PackedLinear(layer))
        _store_in_bfloat16(module)
    elif precision == "auto":
        for conv in wide_convs:
            conv.forward = winograd.WinogradForward(conv)  # type: ignore[arg-type]


def _replaceable_layers(module: nn.Module) -> Iterator[tuple[nn.Module, dict[str, nn.Linear]]]:
    """Each module whose ``packed_parts`` hold linear layers, with those layers by name."""
    for owner in [m for m in module.modules() if hasattr(m, "packed_parts")]:
        parts = tuple(f"{part}." for part in owner.packed_parts)  # type: ignore[union-attr]
        inside = {n: m for n, m in owner.named_modules() if n.startswith(parts)}
        if layers := {n: m for n, m in inside.items() if isinstance(m, nn.Linear)}:
            yield owner, layers


def store_in_8_bits(module: nn.Module, kind: type[int8.Int8Linear]) -> None:
    """Put layers of this ``kind`` in place of the linear layers of all ``packed_parts``.

    A module's ``not_in_8_bits`` names the parts to leave. If its ``published_file`` says where its
    weights are from, their rounding is kept on disk.
    """
    for owner, layers in _replaceable_layers(module):
        kept = getattr(owner, "not_in_8_bits", ())
        chosen = {name: layer for name, layer in layers.items() if not name.startswith(kept)}
        origin = getattr(owner, "published_file", None)
        rounded = rounded_weights(chosen, type(owner).__name__, origin) if chosen else {}
        for name, weight in rounded.items():
            owner.set_submodule(name, kind(weight, layers[name].bias))


def _store_in_bfloat16(module: nn.Module) -> None:
    for name, child in module.named_children():
        if name in getattr(module, "float32_parts", ()):
            continue
        if isinstance(child, nn.Linear | nn.Conv2d):
            child.bfloat16()
        else:
            _store_in_bfloat16(child)
