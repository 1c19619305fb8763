"""Classes that a model was taught, by training or by examples.

A phrase that names one of them gets that class's own classifier, and any other phrase is left
alone. Names are recognized by their text vectors, so an exported graph knows them too.

Shapes: T phrases, N classes, F forms of each name, C text channels, D region channels.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.interfaces import TextEncoder
from dbnet_mm.models.phrases.composed import ComposedTextEncoder
from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.models.structures import Classifiers
from dbnet_mm.text.inflection import FORMS, forms_of
from dbnet_mm.text.wordings import bare_phrase
from dbnet_mm.utils.errors import InputError

if TYPE_CHECKING:
    from dbnet_mm.models.detector import DBNetDetector

FROM_DATA = "from_data"
# Of a vector's length: more than bfloat16 moves it, and less than another word does. 8 bits can
# move it by more, so a stored model's keys are made, and its phrases read, in floats.
_TOLERANCE = 0.05


def _distinct_forms(names: Sequence[str]) -> list[str]:
    """(N x F) phrases. Where "glass" and "glasses" are both classes, each means only itself."""
    owners: dict[str, str] = {}
    for name in names:
        if (first := owners.setdefault(bare_phrase(name), name)) != name:
            raise InputError(f"{first!r} and {name!r} are one name to the model. Change one.")
    return [
        form if owners.get(bare_phrase(form), name) == name else name
        for name in names
        for form in forms_of(name)
    ]


@MODELS.register_module()
class TaughtClasses(nn.Module):
    """A class's classifier is ``gain`` x its name's own + what it has learned.

    Args:
        text_channels, region_channels: the detector supplies them.
        names: the classes. ``dbnet-mm train`` replaces 'from_data' by those of the data.
        learns: how many of the last region channels have weights here; by default all.
        margins: for each class, the room to add around its boxes; see ``regions.margins``.
    """

    keys: Tensor
    others: Tensor
    margins: Tensor | None

    def __init__(
        self,
        text_channels: int,
        region_channels: int,
        names: Sequence[str],
        learns: int | None = None,
        margins: Sequence[float] = (),
    ) -> None:
        super().__init__()
        if isinstance(names, str) or not names:
            raise InputError("model.taught.names must list the classes, or use `dbnet-mm train`.")
        self.names, self.region_channels = list(names), region_channels
        self.register_buffer("keys", torch.zeros(len(names), FORMS, text_channels))
        self.register_buffer("others", torch.zeros(()))  # added to the logits of all other phrases
        if margins and len(margins) != len(names):
            raise InputError("model.taught.margins needs one number for each class.")
        room = torch.tensor(margins) if any(margins) else None
        self.register_buffer("margins", room, persistent=False)
        self.gains = nn.Parameter(torch.ones(len(names)))
        self.weights = nn.Parameter(torch.zeros(len(names), learns or region_channels))
        self.biases = nn.Parameter(torch.zeros(len(names)))

    @torch.no_grad()
    def encode_names(self, encoder: TextEncoder) -> Tensor:
        """(N, F, C): the ``keys`` as this encoder gives them."""
        encoder.require_readable(self.names)
        forms = _distinct_forms(self.names)
        if isinstance(encoder, ComposedTextEncoder):  # it reads them so, and each is costly
            forms = list(map(bare_phrase, forms))
        distinct = list(dict.fromkeys(forms))
        vectors = dict(
            zip(distinct, encoder.encode_phrases(distinct, self.keys.device), strict=True)
        )
        return torch.stack([vectors[form] for form in forms]).float().view_as(self.keys)

    @torch.no_grad()
    def read_names(self, encoder: TextEncoder) -> None:
        """Encode the names. Weights that were loaded for a class of another name are forgotten."""
        keys = self.encode_names(encoder)
        is_new = ~_is_named(keys[:, 0], self.keys[:, 0])
        self.gains[is_new], self.weights[is_new], self.biases[is_new] = 1, 0, 0
        self.keys[is_new] = keys[is_new]

    @torch.no_grad()
    def rescale(self, lines: Mapping[str, tuple[float, float]]) -> None:
        """Given (slope, offset) by class, make its logits slope x what they were + offset."""
        slopes, offsets = torch.tensor([lines[name] for name in self.names]).to(self.gains).T
        self.gains.mul_(slopes)
        self.weights.mul_(slopes[:, None])
        self.biases.mul_(slopes).add_(offsets)

    def raise_untaught(self, model: "DBNetDetector", phrases: Sequence[str], rise: float) -> None:
        """Put all other phrases' logits ``rise`` above the published ones, if they still are so."""
        if "head" in model.frozen:
            self.others.fill_(rise)

    def _recognize(self, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each phrase's nearest class (T,), whether it names that (T,), and its vector if so."""
        keys = self.keys.flatten(0, 1)
        with full_precision(text.device):
            nearest = (2 * text @ keys.T - keys.square().sum(1)).argmax(1)
        classes = nearest // FORMS
        return classes, _is_named(text, keys[nearest]), text - keys[nearest] + self.keys[classes, 0]

    def forward(self, text: Tensor, head: Callable[[Tensor], Classifiers]) -> Classifiers:
        """From text vectors (T, C). An adapter's channels count only for taught classes."""
        classes, is_taught, named = self._recognize(text.float())
        own = head(torch.where(is_taught[:, None], named.to(text.dtype), text))
        weights = F.pad(own.weights.float(), (0, self.region_channels - own.weights.shape[1]))
        gains = torch.where(is_taught, self.gains[classes], 1.0)
        learned = F.pad(self.weights[classes], (self.region_channels - self.weights.shape[1], 0))
        return Classifiers(
            gains[:, None] * weights + learned * is_taught[:, None],
            gains * own.biases + torch.where(is_taught, self.biases[classes], self.others),
        )


def _is_named(text: Tensor, keys: Tensor) -> Tensor:
    """(T,): whether each vector is its key. Both are (T, C).

    Channels that the key does not use do not count, so "cell on the left" still names "cell".
    """
    distances = ((text - keys) * (keys != 0)).square().sum(1)
    return distances < _TOLERANCE**2 * keys.square().sum(1)
