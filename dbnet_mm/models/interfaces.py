"""What a region pathway, a text encoder and a head must provide."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from mmengine.model import BaseModule, initialize
from torch import Tensor

from dbnet_mm.models.phrases.cache import CHUNK, CopyableLock, PhraseCache
from dbnet_mm.models.phrases.store import PhraseStore
from dbnet_mm.models.structures import ImageBatch, PhraseBatch, Regions
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.ops.tensors import to_device
from dbnet_mm.utils.errors import InputError

if TYPE_CHECKING:
    from dbnet_mm.models.objective.sampler import RegionTextSampler

_NAMED_FAULTS = 20

# What a head makes of T phrases: a NamedTuple of tensors with one row a phrase. In DBNet itself
# it is ``Classifiers``.
EncodedPhrases = Any


class Component(BaseModule):
    """A part of the detector."""

    def init_weights(self) -> None:
        """Load or draw starting weights. Called once before training, and never for inference."""
        # mmengine would call its children's init_weights too. In a tower from transformers, that
        # method draws random weights over the pretrained ones.
        if self.init_cfg:
            initialize(self, self.init_cfg)

    def prepare_for_inference(self) -> None:
        """Rearrange for speed. After it, the component need not be able to train or be saved."""

    def files(self) -> dict[str, bytes]:
        """What a model folder must hold, besides weights, to build this component offline.

        If there are any, the ``pretrained`` argument will name the folder that has them.
        """
        return {}


class RegionPathway(Component, ABC):
    """Turns images into boxes with features of ``out_channels``. Boxes are in resized pixels."""

    out_channels: int

    @property
    def needs_boxes(self) -> bool:
        """Whether it can only describe given boxes, and proposes none."""
        return False

    def relocate(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Features (..., D) that were encoded in a crop, as they stand in the whole photo.

        ``boxes`` (..., 4) are shares of that photo. Only channels that say where a box is change.
        """
        return features

    @abstractmethod
    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        """Describe the given boxes, or boxes of the pathway's own."""

    def forward_groups(
        self, groups: Sequence[ImageBatch], boxes: Sequence[Boxes | None]
    ) -> list[Regions]:
        """:meth:`forward` for each group of a batch whose images differ in shape."""
        return [self(images, own) for images, own in zip(groups, boxes, strict=True)]

    @abstractmethod
    def training_regions(
        self,
        images: ImageBatch,
        proposals: Boxes | None,
        truths: Boxes,
        sampler: "RegionTextSampler",
    ) -> tuple[Regions, dict[str, Tensor]]:
        """The regions that ``sampler`` chooses, and the pathway's own losses."""


class TextEncoder(Component, ABC):
    """Turns phrases into vectors of ``out_channels``, each independent of the others."""

    out_channels: int

    def __init__(self, init_cfg: dict | list[dict] | None = None) -> None:
        super().__init__(init_cfg)
        self.is_frozen = False  # set by the detector if this encoder never trains
        self.store: PhraseStore | None = None  # set where the weights can no longer change
        self._frozen_vectors = PhraseCache(outlasts_training=True)
        self._last_readable: frozenset[str] = frozenset()
        self._tokenizer_lock = CopyableLock()  # Hugging Face's serve one thread at a time
        self._ready_tokens: tuple[dict[str, int], Tensor] | None = None  # each phrase's row

    @property
    def phrases_at_a_time(self) -> int:
        """How many phrases a CPU encodes in one step. A costly encoder takes fewer."""
        return CHUNK

    @abstractmethod
    def tokenize(self, phrases: Sequence[str]) -> Tensor:
        """(T, L) integers, on the CPU."""

    @abstractmethod
    def forward(self, tokens: Tensor) -> Tensor:
        """(T, out_channels)."""

    def unreadable(self, phrases: Sequence[str]) -> dict[str, str]:
        """The phrases that ``tokenize`` would cut or lose part of, each with the reason."""
        return {}

    def known_phrases(self) -> Sequence[str]:
        """A broad sample of what a pretrained encoder knows, which fine-tuning should not undo."""
        return ()

    def encode_phrases(self, phrases: Sequence[str], device: torch.device) -> Tensor:
        """(T, out_channels). While the rest trains, a frozen encoder reads each phrase once."""
        if self.training and self.is_frozen:
            return self._frozen_vectors.get(
                phrases, lambda new: (self._stored_or_encoded(new, device),), device
            )[0]
        return self._stored_or_encoded(phrases, device)

    def _stored_or_encoded(self, phrases: Sequence[str], device: torch.device) -> Tensor:
        if self.store is None:
            return self._encode(phrases, device)
        vectors = self.store.read(phrases)
        if new := [phrase for phrase in phrases if phrase not in vectors]:
            encoded = dict(zip(new, self._encode(new, device).float().cpu().numpy(), strict=True))
            with self._tokenizer_lock:  # being in the store vouches for a phrase
                cut = self.unreadable(new)
            self.store.write({p: vector for p, vector in encoded.items() if p not in cut})
            vectors |= encoded
        return to_device(torch.from_numpy(np.stack([vectors[p] for p in phrases])), device)

    @contextmanager
    def using_tokens(self, phrases: Sequence[str], tokens: Tensor) -> Iterator[None]:
        """Within it, these phrases are not tokenized again."""
        self._ready_tokens = {phrase: row for row, phrase in enumerate(phrases)}, tokens
        try:
            yield
        finally:
            self._ready_tokens = None

    def _encode(self, phrases: Sequence[str], device: torch.device) -> Tensor:
        if (ready := self._ready_tokens) and all(phrase in ready[0] for phrase in phrases):
            tokens = ready[1][[ready[0][phrase] for phrase in phrases]]
        else:
            with self._tokenizer_lock:
                tokens = self.tokenize(phrases)
        return self(to_device(tokens, device))

    def require_readable(self, phrases: Sequence[str]) -> None:
        """Refuse phrases whose score would stand for only a part of them."""
        checked = self._last_readable  # one list is often asked of photo after photo
        if not (new := [phrase for phrase in phrases if phrase not in checked]):
            return
        stored = self.store.read(new) if self.store else {}
        unknown = [phrase for phrase in new if phrase not in stored]
        with self._tokenizer_lock:
            reasons = self.unreadable(unknown) if unknown else {}
        reasons |= {p: "it has no letter or digit" for p in new if not any(map(str.isalnum, p))}
        faults = [f"{phrase[:300]!r}: {reason}" for phrase, reason in reasons.items()]
        if len(faults) > _NAMED_FAULTS:
            faults[_NAMED_FAULTS:] = [f"and {len(faults) - _NAMED_FAULTS:,} more"]
        if faults:
            raise InputError("\n  ".join(["The model cannot read these phrases whole:", *faults]))
        self._last_readable = frozenset(phrases)


class ScoringHead(Component, ABC):
    """Where phrases meet regions. It is built with ``text_channels`` and ``region_channels``."""

    reads_phrases_on_cpu = False  # whatever the model's device, because they steer its control flow

    @property
    def is_linear(self) -> bool:
        """Whether a score is ``weights . feature + bias``, which search and export rely on."""
        return False

    @abstractmethod
    def forward(self, text: Tensor) -> EncodedPhrases:
        """From the text encoder's (T, C) to all that scoring needs of each phrase."""

    @abstractmethod
    def score(self, phrases: EncodedPhrases, regions: Regions) -> Tensor:
        """Float32 logits (B, T, R). Their values at padding do not matter."""

    @abstractmethod
    def losses(
        self, phrases: EncodedPhrases, regions: Regions, labels: Tensor, batch: PhraseBatch
    ) -> dict[str, Tensor]:
        """The training losses, given the assigner's ``labels`` (B, T, R)."""

    def auxiliary_losses(self, text_encoder: TextEncoder, regions: Regions) -> dict[str, Tensor]:
        """Losses on phrases of the head's own choosing, which the data does not label."""
        return {}
