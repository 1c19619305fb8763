"""Which feature maps a backbone and a neck give, and which of them to pool from."""

from collections.abc import Iterable, Sequence
from math import log2
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dbnet_mm.utils.errors import InputError

_PROBE_SIDE = 256
_COARSEST_POOLED = 32  # a pyramid's coarser maps only serve the RPN


class Level(NamedTuple):
    """One feature map."""

    channels: int
    stride: int


def run_in_turn(parts: Iterable[nn.Module], pixels: Tensor) -> list[Tensor]:
    """The maps that a backbone, and then any neck, make of (B, 3, H, W)."""
    x: Any = pixels
    for part in parts:
        x = part(x)
        x = (x,) if isinstance(x, Tensor) else x  # a few of mmdet's backbones give a lone map
    return list(x)


class _Chain(nn.ModuleList):
    def forward(self, pixels: Tensor) -> list[Tensor]:
        return run_in_turn(self, pixels)


@torch.no_grad()
def measure_levels(parts: Sequence[nn.Module]) -> list[Level]:
    """Run a blank image through a backbone and any neck, since mmdet's do not state their maps."""
    network = _Chain(parts).eval()
    # Zeros stand in for the weights, which are not there yet in a model that is being loaded.
    zeros = {name: torch.zeros(()).expand(p.shape) for name, p in network.named_parameters()}
    blank = torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE)
    try:
        maps = torch.func.functional_call(network, zeros, blank)
    except (RuntimeError, AssertionError, IndexError, NotImplementedError) as error:
        names = " with ".join(type(part).__name__ for part in parts)
        advice = ""
        if len(parts) > 1:
            widths = [level.channels for level in measure_levels(parts[:1])]
            advice = f" The backbone gives {widths} channels, which neck.in_channels must repeat."
        raise InputError(f"{names} cannot process an image ({error}).{advice}") from error
    network.train()
    return [Level(m.shape[1], 2 ** round(log2(_PROBE_SIDE / m.shape[3]))) for m in maps]


def pooled_levels(levels: Sequence[Level], strides: Sequence[int] | None) -> list[int]:
    """The positions of the maps to pool from: those of ``strides``, or else the natural ones.

    These are a pyramid's maps down to stride 32 or, where the maps differ in width, the last.
    """
    if strides is None:
        if len({level.channels for level in levels}) > 1:
            return [len(levels) - 1]
        fine = [i for i, level in enumerate(levels) if level.stride <= _COARSEST_POOLED]
        strides = sorted({levels[i].stride for i in fine or [0]})

    by_stride = {level.stride: i for i, level in enumerate(levels)}
    chosen = [by_stride[stride] for stride in strides if stride in by_stride]
    if len(chosen) < len(strides) or len({levels[i].channels for i in chosen}) != 1:
        offered = ", ".join(f"stride {stride} with {width} channels" for width, stride in levels)
        raise InputError(
            f"roi_extractor.featmap_strides={list(strides)} must name feature maps of one width. "
            f"There are: {offered}."
        )
    return chosen
