"""Scoring and training with a captioner: how likely is this phrase, given this region?

B images, T phrases, R regions, D feature channels, L places in a phrase, V word ids, N prefixes.
"""

from abc import abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dbnet_mm.models.baselines.words import BOUNDARY
from dbnet_mm.models.interfaces import ScoringHead
from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.models.structures import POSITIVE, PhraseBatch, Regions
from dbnet_mm.ops.tensors import to_device

State = tuple[Tensor, ...]  # each (N, R or 1, ...)

_PHRASES_AT_A_TIME = 256
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 22, 1 << 28  # in the widest tensor of one step
_SURELY = -1e-7  # the log-probability of a sure phrase: at 0 its logit would be infinite


class Words(NamedTuple):
    """What a captioner needs of each phrase."""

    ids: Tensor  # (T, L) from a WordVocabulary, on the CPU


class CaptionHead(ScoringHead):
    """Scores a pair by the phrase's likelihood under a language model that has seen the region.

    The score is the n-th root of the likelihood. With ``per_word``, n counts the phrase's own
    words. Without, n is the same for all phrases, so pairs rank by their summed log-likelihood; the
    likelihood itself would often be 0 in a result file's six decimals.

    Args:
        text_channels, region_channels: the detector supplies them.
        channels: of the word vectors and the LSTMs.
        dropout: on region features and before the word prediction, in training.
        per_word: see above. It changes only how different phrases compare.
    """

    scores_the_end: bool  # whether a score includes the probability that the phrase stops there
    reads_phrases_on_cpu = True

    def __init__(
        self,
        text_channels: int,
        region_channels: int,
        channels: int = 512,
        dropout: float = 0.3,
        per_word: bool = True,
    ) -> None:
        super().__init__()
        self.channels, self.per_word = channels, per_word
        self._widest = max(text_channels, 4 * channels)
        self.dropout = nn.Dropout(dropout)
        self.build_layers(text_channels, region_channels, channels)
        self.float32_parts = [name for name, _ in self.named_children()]

    @abstractmethod
    def build_layers(self, words: int, region_channels: int, channels: int) -> None:
        """Make the language model, for ``words`` ids."""

    @abstractmethod
    def start(self, features: Tensor) -> State:
        """The state before any word, from (N, R, D). The R regions are of one image."""

    @abstractmethod
    def step(self, state: State, words: Tensor) -> tuple[State, Tensor]:
        """Read one word (N,) of each prefix. Gives the new state and the next word's (N, R, V)."""

    def forward(self, text: Tensor) -> Words:
        return Words(text)

    def _log_likelihoods(self, state: State, rows: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        """(T, R): the log-probability of phrase t's first ``lengths[t]`` ids, from ``rows[t]``.

        Phrases that begin alike from one row share their steps, so "a" is read only once. That is
        worked out on the CPU, where all arguments but ``state`` are.
        """
        total = state[0].new_zeros(len(ids), state[0].shape[1], dtype=torch.float32)
        going = torch.arange(len(ids))
        last_words = torch.full_like(going, BOUNDARY)
        for place in range(int(lengths.max())):
            longer = lengths[going] > place
            going, rows, last_words = going[longer], rows[longer], last_words[longer]
            prefixes, rows = (rows * self._widest + last_words).unique(return_inverse=True)
            sources, words = to_device(
                torch.stack([prefixes // self._widest, prefixes % self._widest]), total.device
            )
            state, logits = self.step(tuple(part[sources] for part in state), words)
            last_words = ids[going, place]
            phrase, prefix, word = to_device(torch.stack([going, rows, last_words]), total.device)
            total[phrase] += logits.float().log_softmax(-1)[prefix, :, word]
        return total

    def _score_image(self, ids: Tensor, lengths: Tensor, features: Tensor) -> Tensor:
        """(T, R) log-likelihoods for one image's (R, D), a few regions at a time."""
        elements = _CPU_ELEMENTS if features.is_cpu else _GPU_ELEMENTS
        step = max(elements // (len(ids) * self._widest), 1)
        rows = torch.zeros_like(lengths)
        parts = [
            self._log_likelihoods(self.start(part[None]), rows, ids, lengths)
            for part in features.split(step)
        ]
        return torch.cat(parts, 1)

    def scored_lengths(self, phrases: Words) -> Tensor:
        """(T,) how many ids of each phrase count in its score."""
        return ((phrases.ids != BOUNDARY).sum(1) + self.scores_the_end).clamp(min=1)

    def score(self, phrases: Words, regions: Regions) -> Tensor:
        ids, features = phrases.ids, regions.features.float()
        lengths = self.scored_lengths(phrases)
        total = features.new_zeros(len(features), len(ids), features.shape[1])
        with full_precision(features.device):
            for first in range(0, len(ids), _PHRASES_AT_A_TIME):
                rows = slice(first, first + _PHRASES_AT_A_TIME)
                for image, own in enumerate(features):
                    total[image, rows] = self._score_image(ids[rows], lengths[rows], own)
        log_score = total / (
            to_device(lengths, total.device)[:, None] if self.per_word else ids.shape[1]
        )
        log_score = log_score.clamp(max=_SURELY)
        return log_score - (-log_score.expm1()).log()  # the logit, whose sigmoid is the score

    def losses(
        self, phrases: Words, regions: Regions, labels: Tensor, batch: PhraseBatch
    ) -> dict[str, Tensor]:
        """The cross-entropy for each word of an image's phrases, each on one positive region."""
        positive = labels == POSITIVE
        counted = positive.any(2)
        run = counted.to("cpu", copy=True)
        run[0, 0] = True  # a batch without annotations must still use every weight
        pairs = run.nonzero().T
        images, texts = to_device(pairs, labels.device)
        candidates = positive[images, texts]
        drawn = (torch.rand(candidates.shape, device=labels.device) + candidates).argmax(1)
        features = self.dropout(regions.features[images, drawn].float())

        ids, weights = phrases.ids[pairs[1]], counted[images, texts]
        lengths = (ids != BOUNDARY).sum(1) + 1
        rows = torch.arange(len(ids))
        total = self._log_likelihoods(self.start(features[:, None]), rows, ids, lengths)[:, 0]
        words = (to_device(lengths, total.device) * weights).sum()
        return {"loss_words": -(total * weights).sum() / words.clamp(min=1)}
