"""What a text encoder and a region pathway must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from dbnet_mm.models.structures import ImageBatch, Regions
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.utils.errors import InputError

if TYPE_CHECKING:
    from dbnet_mm.models.objective.sampler import RegionTextSampler

_NAMED_FAULTS = 20


class Component(nn.Module):
    def init_weights(self) -> None:
        """Load or draw starting weights. Called once before training, and never for inference."""

    def files(self) -> dict[str, bytes]:
        """What a model folder must hold, besides weights, to build this component offline.

        If there are any, the ``pretrained`` argument will name the folder that has them.
        """
        return {}


class TextEncoder(Component, ABC):
    """Turns phrases into vectors of ``out_channels``, each independent of the others."""

    out_channels: int

    @abstractmethod
    def tokenize(self, phrases: Sequence[str]) -> Tensor:
        """(T, L) integers, on the CPU."""

    @abstractmethod
    def forward(self, tokens: Tensor) -> Tensor:
        """(T, out_channels)."""

    def unreadable(self, phrases: Sequence[str]) -> dict[str, str]:
        """The phrases that ``tokenize`` would cut or lose part of, each with the reason."""
        return {}

    def refuse_unreadable(self, phrases: Sequence[str]) -> None:
        empty = {p: "it has no letter or digit" for p in phrases if not any(map(str.isalnum, p))}
        faults = [f"{p[:300]!r}: {why}" for p, why in (self.unreadable(phrases) | empty).items()]
        if len(faults) > _NAMED_FAULTS:
            faults[_NAMED_FAULTS:] = [f"and {len(faults) - _NAMED_FAULTS:,} more"]
        if faults:
            raise InputError("\n  ".join(["The model cannot read these phrases whole:", *faults]))

    def known_phrases(self) -> Sequence[str]:
        """A broad sample of what a pretrained encoder knows, which fine-tuning should not undo."""
        return ()


class RegionPathway(Component, ABC):
    """Turns images into boxes with features of ``out_channels``. Boxes are in resized pixels."""

    out_channels: int

    @abstractmethod
    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        """Describe the given boxes, or boxes of the pathway's own."""

    @abstractmethod
    def training_regions(
        self,
        images: ImageBatch,
        proposals: Boxes | None,
        truths: Boxes,
        sampler: "RegionTextSampler",
    ) -> tuple[Regions, dict[str, Tensor]]:
        """The regions that ``sampler`` chooses, and the pathway's own losses."""
