"""Small helpers that let a GPU work on without waiting for the host."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of ``values`` where ``mask`` is set, or zero if it is set nowhere."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy ``values`` to ``device``, in the background where that is safe."""
    # Apple's MPS reads the source later, when a temporary tensor is already gone.
    if not values.is_cpu or device.type in ("cpu", "mps"):
        return values.to(device)
    if device.type == "cuda" and not values.is_pinned():  # or a large copy would wait after all
        values = torch.empty_like(values, pin_memory=True).copy_(values)
    return values.to(device, non_blocking=True)


def upload_like(values: Any, like: Tensor) -> Tensor:
    """As ``like.new_tensor(values)``, which waits for a GPU."""
    return to_device(torch.tensor(values, dtype=like.dtype), like.device)


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Bring tensors of one device to the CPU in one copy, and so with one wait."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    # The widest types go first, so that each starts at a multiple of its own width.
    order = sorted(range(len(tensors)), key=lambda index: -tensors[index].element_size())
    flat = [tensors[index].detach().flatten() for index in order]
    raw = [own.clone(memory_format=torch.contiguous_format).view(torch.uint8) for own in flat]
    parts = dict(zip(order, torch.cat(raw).cpu().split(list(map(len, raw))), strict=True))
    return [parts[index].view(own.dtype).view(own.shape) for index, own in enumerate(tensors)]
