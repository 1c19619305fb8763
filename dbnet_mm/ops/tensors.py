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
    """Bring tensors from a GPU to the CPU in one copy, and so with one wait."""
    fetched = list(tensors)
    places = [place for place, tensor in enumerate(tensors) if not tensor.is_cpu]
    if not places:
        return fetched
    # The widest types go first, so that each starts at a multiple of its own width.
    places.sort(key=lambda place: -tensors[place].element_size())
    dense = (tensors[p].detach().clone(memory_format=torch.contiguous_format) for p in places)
    raw = [tensor.flatten().view(torch.uint8) for tensor in dense]
    for place, part in zip(places, torch.cat(raw).cpu().split(list(map(len, raw))), strict=True):
        fetched[place] = part.view(tensors[place].dtype).view(tensors[place].shape)
    return fetched
