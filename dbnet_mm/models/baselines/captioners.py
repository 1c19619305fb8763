"""DenseCap's and SCRC's language models, one word at a time.

N prefixes, R regions, D feature channels, H hidden channels, V word ids. A state is a tuple of
(N, R, ...) tensors. Whatever all regions share has R = 1, so it is computed once and broadcast.
"""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from dbnet_mm.models.baselines.head import CaptionHead, State
from dbnet_mm.models.baselines.scene import split_scene


class _LSTM(nn.Module):
    """One step of an LSTM. Unlike ``nn.LSTMCell`` it broadcasts, so a word is projected once."""

    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.input = nn.Linear(in_channels, 4 * channels)
        self.recurrent = nn.Linear(channels, 4 * channels, bias=False)

    def forward(
        self, x: Tensor, hidden: Tensor, cell: Tensor, static: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """``static`` is an input that every step gets, already projected to the four gates."""
        gates = self.input(x) + static + self.recurrent(hidden)
        enter, keep, candidate, leave = gates.chunk(4, -1)
        cell = keep.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
        return leave.sigmoid() * cell.tanh(), cell


@MODELS.register_module()
class DenseCapHead(CaptionHead):
    """Johnson et al. (2016): one LSTM, which reads the region's feature before the first word.

    The arguments are those of :class:`CaptionHead`.
    """

    scores_the_end = True

    def build_layers(self, words: int, region_channels: int, channels: int) -> None:
        self.region = nn.Linear(region_channels, channels)
        self.embedding = nn.Embedding(words, channels)
        self.lstm = _LSTM(channels, channels)
        self.output = nn.Linear(channels, words)

    def start(self, features: Tensor) -> State:
        zeros = features.new_zeros(1, 1, self.channels)
        return self.lstm(self.region(features).relu(), zeros, zeros)

    def step(self, state: State, words: Tensor) -> tuple[State, Tensor]:
        hidden, cell = self.lstm(self.embedding(words)[:, None], *state)
        return (hidden, cell), self.output(self.dropout(hidden))


@MODELS.register_module()
class SCRCHead(CaptionHead):
    """Hu et al. (2016): a language LSTM feeds two more, whose predictions are added.

    The local one also sees the region's feature and place at every word, and the global one the
    whole image's feature. A ``SceneRegionPathway`` supplies all three. The arguments are those of
    :class:`CaptionHead`.
    """

    scores_the_end = False  # the authors train on it, but leave it out of a query's score

    def build_layers(self, words: int, region_channels: int, channels: int) -> None:
        region, image = split_scene(torch.empty(region_channels))
        self.region = nn.Linear(len(region), 4 * channels, bias=False)
        self.image = nn.Linear(len(image), 4 * channels, bias=False)
        self.embedding = nn.Embedding(words, channels)
        self.language_lstm = _LSTM(channels, channels)
        self.local_lstm = _LSTM(channels, channels)
        self.global_lstm = _LSTM(channels, channels)
        self.local_output = nn.Linear(channels, words)
        self.global_output = nn.Linear(channels, words, bias=False)

    def start(self, features: Tensor) -> State:
        region, image = split_scene(features)
        zeros = features.new_zeros(len(features), 1, self.channels)
        return self.region(region), self.image(image[:, :1]), *[zeros] * 6

    def step(self, state: State, words: Tensor) -> tuple[State, Tensor]:
        region, image = state[:2]
        language = self.language_lstm(self.embedding(words)[:, None], *state[2:4])
        local = self.local_lstm(language[0], *state[4:6], static=region)
        whole = self.global_lstm(language[0], *state[6:8], static=image)
        logits = self.local_output(self.dropout(local[0]))
        logits = logits + self.global_output(self.dropout(whole[0]))
        return (region, image, *language, *local, *whole), logits
