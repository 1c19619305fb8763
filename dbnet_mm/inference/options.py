"""What a user may ask of detection, checked in one place for the commands and for Python."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from dbnet_mm.inference.inputs import checked_phrases
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.limits import MAX_TILES

Globs = str | os.PathLike | Sequence[str]


@dataclass(frozen=True)
class Options:
    """The options of :class:`PhraseInferencer`, whose docstring explains them."""

    threshold: float | None = None
    top_k: int | None = None
    nms_iou: float | None = None
    one_label: bool = False
    not_: Sequence[str] = ()
    tiles: int | None = None
    exclude: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise InputError(f"The threshold is a probability from 0 to 1, not {self.threshold}.")
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k must be at least 1, not {self.top_k}.")
        if self.nms_iou is not None and not 0 <= self.nms_iou <= 1:
            raise InputError(f"The NMS IoU is an overlap from 0 to 1, not {self.nms_iou}.")
        if self.tiles is not None and self.tiles not in range(1, MAX_TILES + 1):
            raise InputError(f"tiles must be from 1 to {MAX_TILES}, not {self.tiles}.")
        # One string stands for a list of one.
        object.__setattr__(self, "not_", checked_phrases(self.not_ or ()))
        object.__setattr__(self, "exclude", patterns(self.exclude))

    def least_score(self, models_own: float) -> float:
        """``top_k`` alone asks for that many, whatever their score."""
        if self.threshold is not None:
            return self.threshold
        return 0.0 if self.top_k else models_own


def patterns(exclude: Globs | None) -> list[str]:
    listed = [exclude] if isinstance(exclude, str | os.PathLike) else exclude or ()
    return [os.fspath(pattern) for pattern in listed if pattern]
