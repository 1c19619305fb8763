"""Parts of a detector that stay as they were published, and so need not be saved with it.

The default model's towers weigh 2 GB, and what fine-tuning learns on top of them 8 MB.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from dbnet_mm.models.building import build
from dbnet_mm.models.pretrained import towers_closed, towers_in
from dbnet_mm.utils.errors import InputError

BORROWABLE = ("region_pathway", "text_encoder")


def build_borrowed(config: dict, prepare: Callable[[nn.Module], object]) -> Any:
    """A part whose towers load their own weights when first used, and are then prepared."""
    with towers_closed():
        part = build(config)
    if list(part.parameters()):
        raise InputError(f"{type(part).__name__} has weights of its own, so it cannot be borrowed.")
    for tower in towers_in(part).values():
        tower.when_opened(None, prepare)
    return part


def leave_out_of_state(detector: nn.Module, parts: Sequence[str]) -> None:
    """Have ``state_dict`` omit these parts, and ``load_state_dict`` not miss them."""
    if unknown := [part for part in parts if part not in BORROWABLE]:
        raise InputError(f"model.borrowed takes {' and '.join(BORROWABLE)}, not {unknown[0]}.")

    def omit(_module: nn.Module, state: dict[str, Tensor], prefix: str, _meta: dict) -> None:
        starts = tuple(f"{prefix}{part}." for part in parts)
        for name in [name for name in state if name.startswith(starts)]:
            del state[name]

    def excuse(_module: nn.Module, report: Any) -> None:
        missing = report.missing_keys
        missing[:] = [name for name in missing if not any(f"{p}." in name for p in parts)]

    if parts:
        detector.register_state_dict_post_hook(omit)
        detector.register_load_state_dict_post_hook(excuse)
