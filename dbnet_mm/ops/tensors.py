"""Small helpers that let a GPU work on without waiting for the host."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean of ``values`` where ``mask`` is set, or zero if it is set nowhere."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Copy ``values`` to ``device``, in the background where that is safe."""
    # CUDA takes its own copy of the source first. Apple's MPS reads it later, when a temporary
    # tensor is already gone.
    return values.to(device, non_blocking=device.type == "cuda")
