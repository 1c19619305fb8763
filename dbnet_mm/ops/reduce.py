"""Reductions over masked tensors that need no indexing, and so no wait for the GPU."""

from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Zero where the mask is empty."""
    return values.where(mask, 0).sum() / mask.sum().clamp(min=1)
