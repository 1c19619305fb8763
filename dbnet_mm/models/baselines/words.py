"""Phrases as word ids, with a vocabulary that is part of the model's weights."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from mmdet.registry import MODELS
from torch import Tensor

from dbnet_mm.models.interfaces import TextEncoder
from dbnet_mm.text.normalize import words_of
from dbnet_mm.utils.errors import InputError

BOUNDARY = 0  # the id that starts a phrase, ends it and pads it
UNKNOWN = 1
FIRST_WORD = 2
_VACANT = torch.iinfo(torch.int64).max  # above every code, so vacant places sort last


@lru_cache(maxsize=1 << 17)
def _code(word: str) -> int:
    """A positive 57-bit number that stands for the word in every process."""
    digest = hashlib.blake2b(word.encode(), digest_size=7).digest()
    return int.from_bytes(digest, "big") + 1


@MODELS.register_module()
class WordVocabulary(TextEncoder):
    """Gives each phrase as (max_words + 1) ids: its words, then ``BOUNDARY`` to the end.

    An id stands for a one-hot vector of ``out_channels``. ``VocabularyHook`` chooses the words when
    training starts. They are kept as numbers in a buffer, so they are saved with the weights.

    Args:
        size: the most words to know. The most frequent ones are taken.
        min_count: a word with fewer occurrences in training is read as ``UNKNOWN``.
        max_words: words read of a phrase.
    """

    codes: Tensor  # (size,) ascending; word i has the id FIRST_WORD + i

    def __init__(self, size: int = 10_000, min_count: int = 15, max_words: int = 20) -> None:
        super().__init__()
        self.min_count, self.max_words = min_count, max_words
        self.out_channels = FIRST_WORD + size
        self.register_buffer("codes", torch.full((size,), _VACANT))
        self._fetched: Tensor | None = None
        self.register_load_state_dict_pre_hook(WordVocabulary._forget_codes)

    def _forget_codes(self, *_hook_arguments: object) -> None:
        self._fetched = None

    def train(self, mode: bool = True) -> "WordVocabulary":
        self._forget_codes()  # an averaging hook may have changed them
        return super().train(mode)

    def _cpu_codes(self) -> Tensor:
        """The captioners read words on the CPU, so the codes are fetched from a GPU once."""
        if self._fetched is None:
            self._fetched = self.codes.cpu()
        return self._fetched

    @property
    def word_count(self) -> int:
        return int((self._cpu_codes() != _VACANT).sum())

    def choose_words(self, phrases: Iterable[tuple[str, int]]) -> None:
        """From each training phrase and the number of its occurrences."""
        counts: Counter[str] = Counter()
        for phrase, count in phrases:
            for word in words_of(phrase):
                counts[word] += count
        frequent = counts.most_common(len(self.codes))
        codes = sorted(_code(word) for word, count in frequent if count >= self.min_count)
        if not codes:
            raise InputError(
                f"No word occurs {self.min_count} times in the training phrases. "
                "Lower model.text_encoder.min_count."
            )
        self.codes.copy_(torch.tensor(codes + [_VACANT] * (len(self.codes) - len(codes))))
        self._forget_codes()

    def tokenize(self, phrases: Sequence[str]) -> Tensor:
        rows = [list(map(_code, words_of(phrase)[: self.max_words])) for phrase in phrases]
        return torch.tensor([row + [0] * (self.max_words + 1 - len(row)) for row in rows])

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.word_count:
            raise InputError("The vocabulary is empty. Train with VocabularyHook in custom_hooks.")
        codes = self._cpu_codes() if tokens.is_cpu else self.codes
        place = torch.searchsorted(codes, tokens).clamp(max=len(codes) - 1)
        ids = torch.where(codes[place] == tokens, FIRST_WORD + place, UNKNOWN)
        return ids.masked_fill(tokens == 0, BOUNDARY)

    def unreadable(self, phrases: Sequence[str]) -> dict[str, str]:
        known = set(self._cpu_codes().tolist()) - {_VACANT}
        reasons = {}
        for phrase in phrases:
            words = words_of(phrase)
            unknown = [word for word in words if _code(word) not in known]
            if len(words) > self.max_words:
                reasons[phrase] = f"it has {len(words)} words and the model reads {self.max_words}"
            elif unknown and known:  # before training there is no vocabulary to be outside of
                reasons[phrase] = f"the model's vocabulary lacks {unknown[0]!r}"
        return reasons
