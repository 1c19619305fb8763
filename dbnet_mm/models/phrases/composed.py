"""Several text towers as one text encoder, for a ``ComposedRegionPathway``.

Shapes: T phrases, W wordings of each, E and S channels of the first and the second tower.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.interfaces import TextEncoder
from dbnet_mm.models.phrases.bridge import BRIDGE_FILE, TextBridge
from dbnet_mm.models.pretrained import TextTower, build_towers, files_of_towers
from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.ops.tensors import to_device
from dbnet_mm.text.wordings import PLACES, TowerInput, encode_for_towers, things_and_places
from dbnet_mm.utils.errors import InputError

_GENERAL_PHRASES = ("something", "thing", "object")


class Reading(msgspec.Struct, forbid_unknown_fields=True):
    """One tower of a composition, and how it reads a phrase."""

    encoder: dict[str, Any]  # the tower's config
    wordings: tuple[tuple[str, float], ...] = (("{}", 1.0),)  # each with its share of the mean
    generality: float = 0.0  # b(t) gains this times the phrase's likeness to "something"


@MODELS.register_module()
class ComposedTextEncoder(TextEncoder):
    """Gives each phrase the towers' classifiers side by side, and then b(t) as one more channel.

    Case, a leading article and closing punctuation make no difference.

    Args:
        towers: for each region tower in turn, the fields of :class:`Reading`.
        bridge: the name of a shipped :class:`TextBridge`, or its file. Where the first tower cannot
            read a phrase, the bridge then derives its vector from the second tower's.
        places: read "on the left" and the like as a place in the photo. The region pathway needs a
            ``place_weight`` for it.
        scale, offset: the logit is ``scale`` x the towers' sum + ``offset``.
        pretrained: set by a model folder, to where it keeps the towers' files.
    """

    towers: Any  # a ModuleList of text towers

    def __init__(
        self,
        towers: Sequence[dict],
        bridge: str | None = None,
        places: bool = False,
        scale: float = 1.0,
        offset: float = 0.0,
        pretrained: str | None = None,
    ) -> None:
        super().__init__()
        try:
            self.readings = msgspec.convert(list(towers), list[Reading])
        except msgspec.ValidationError as error:
            raise InputError(f"The text encoder's towers are not valid: {error}") from None
        self.add_module(
            "towers", nn.ModuleList(build_towers([r.encoder for r in self.readings], pretrained))
        )
        for tower, reading in zip(self.towers, self.readings, strict=True):
            if not isinstance(tower, TextTower):
                raise InputError(
                    f"{type(tower).__name__} is not a TextTower, so it cannot be composed."
                )
            if not reading.wordings or any("{}" not in text for text, _ in reading.wordings):
                raise InputError("A tower needs wordings, each with {} where the phrase goes.")
        if bridge and pretrained and Path(pretrained, BRIDGE_FILE).is_file():
            bridge = str(Path(pretrained, BRIDGE_FILE))
        if bridge and len(self.towers) < 2:
            raise InputError("A bridge needs two towers.")
        self.bridge = TextBridge(bridge, self.towers[:2]) if bridge else None
        self.places, self.scale, self.offset = places, scale, offset
        self.out_channels = sum(tower.out_channels for tower in self.towers)
        self.out_channels += places * len(PLACES) + 1
        self._general_tokens: dict[int, Tensor] = {}

    @property
    def phrases_at_a_time(self) -> int:
        return min(tower.phrases_at_a_time for tower in self.towers)

    def files(self) -> dict[str, bytes]:
        bridge = {BRIDGE_FILE: self.bridge.file_content} if self.bridge else {}
        return files_of_towers(self.towers) | bridge

    def known_phrases(self) -> Sequence[str]:
        return self.towers[0].known_phrases()

    def tower_inputs(self) -> list[TowerInput]:
        return [
            TowerInput(tower.tokenizer, [text for text, _ in reading.wordings], tower.length)
            for tower, reading in zip(self.towers, self.readings, strict=True)
        ]

    def may_cut(self, number: int) -> bool:
        """Whether that tower need not read a phrase whole, since the bridge speaks for it."""
        return number == 0 and self.bridge is not None

    def unreadable(self, phrases: Sequence[str]) -> dict[str, str]:
        things = things_and_places(phrases, self.places)[0]
        reasons: dict[str, str] = {}
        for number, tower in enumerate(self.towers):
            if not self.may_cut(number):
                reasons |= tower.unreadable(things)
        return {
            p: reasons[thing] for p, thing in zip(phrases, things, strict=True) if thing in reasons
        }

    def tokenize(self, phrases: Sequence[str]) -> Tensor:
        inputs = self.tower_inputs()
        if not self._general_tokens:  # here, since forward() may be traced and cannot tokenize
            self._general_tokens = {
                number: torch.from_numpy(tower.encode(_GENERAL_PHRASES))
                for number, tower in enumerate(inputs)
            }
        return torch.from_numpy(encode_for_towers(phrases, inputs, self.places))

    def _pooled(self, number: int, tokens: Tensor) -> Tensor:
        """One tower's unit mean over its wordings, from tokens (T, W x length)."""
        tower, wordings = self.towers[number], self.readings[number].wordings
        vectors = tower.embed(tokens.reshape(-1, tower.length))
        vectors = vectors.reshape(-1, len(wordings), vectors.shape[1]).unbind(1)
        mean: Any = sum(share * v for (_, share), v in zip(wordings, vectors, strict=True))
        return F.normalize(mean, dim=1)

    def embed(self, number: int, tokens: Tensor) -> Tensor:
        """Tower ``number``'s own unit vectors, before any bridge, from all towers' tokens."""
        pairs = zip(self.towers, self.readings, strict=True)
        widths = [len(reading.wordings) * tower.length for tower, reading in pairs]
        return self._pooled(number, tokens.narrow(1, sum(widths[:number]), widths[number]))

    def _biases(self, embeddings: Sequence[Tensor]) -> Tensor:
        """b(t) as (T, 1). OWL-ViT scores a general phrase, such as "person", too low."""
        biases = torch.zeros_like(embeddings[0][:, :1])
        for number, (embedding, reading) in enumerate(zip(embeddings, self.readings, strict=True)):
            if reading.generality:
                general = self._pooled(
                    number, to_device(self._general_tokens[number], biases.device)
                )
                likeness = (embedding * F.normalize(general.mean(0), dim=0)).sum(1, keepdim=True)
                biases = biases + reading.generality * likeness
        return biases

    def forward(self, tokens: Tensor) -> Tensor:
        embeddings = [self.embed(number, tokens) for number in range(len(self.towers))]
        if self.bridge:
            with full_precision(tokens.device):
                embeddings[0] = self.bridge(embeddings[0], embeddings[1])
        parts = [t.as_weights(vectors) for t, vectors in zip(self.towers, embeddings, strict=True)]
        if self.places:
            parts.append(tokens[:, -len(PLACES) :].float())
        biases = self.scale * self._biases(embeddings) + self.offset
        return torch.cat([self.scale * torch.cat(parts, 1), biases], 1)
