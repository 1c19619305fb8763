"""How many boxes outrank each true box, without one sort of all boxes.

Boxes rank by falling score; ties go by phrase id as text, then by image, then by place in the
query's list, as in the official evaluator. A few million boxes at a time are packed into 64-bit
keys in that order and sorted, and the true boxes are looked up among them.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dbnet_mm.data.tables.columns import offsets_of
from dbnet_mm.data.tables.queries import in_level
from dbnet_mm.evaluation.matching import DETECTION_IOUS, Matches
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.heap import release_free_memory
from dbnet_mm.utils.progress import progress

_SCORE_BITS, _PHRASE_BITS, _IMAGE_BITS = 32, 22, 10
_CHUNK_BOXES = 4_000_000


class Hits(NamedTuple):
    """Boxes that are true at some threshold."""

    scores: np.ndarray
    phrase_ids: np.ndarray
    orders: np.ndarray  # of their images
    ties: np.ndarray  # earlier boxes of the same query with the same score
    flags: np.ndarray  # (hits, thresholds)

    @classmethod
    def join(cls, parts: Sequence["Hits"]) -> "Hits":
        ints = np.zeros(0, np.int64)
        none = np.zeros(0, np.float32), ints, ints, ints, np.zeros((0, len(DETECTION_IOUS)), bool)
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


def hits_of(image: Matches, level: int) -> Hits:
    offsets = offsets_of(image.lengths)
    query = np.searchsorted(offsets, image.hits, side="right") - 1
    keep = in_level(image.levels[query], level)
    hits, query = image.hits[keep], query[keep]
    changes = np.concatenate([[0], np.flatnonzero(image.scores[1:] != image.scores[:-1]) + 1])
    run_start = np.maximum(changes[np.searchsorted(changes, hits, "right") - 1], offsets[query])
    orders = np.full(len(hits), image.order)
    return Hits(
        image.scores[hits], image.phrase_ids[query], orders, hits - run_start, image.hit_flags[keep]
    )


class PhraseOrder:
    """Numbers phrase ids in their order as text: 10 comes before 2."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = np.unique(ids)
        if len(self.ids) >= 1 << _PHRASE_BITS:
            raise InputError(f"At most {(1 << _PHRASE_BITS) - 1:,} phrases can be scored at once.")
        self._ranks = np.argsort(np.argsort(self.ids.astype(str)))

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        return self._ranks[np.searchsorted(self.ids, ids)]


def _falling(scores: np.ndarray) -> np.ndarray:
    """Unsigned integers that rise as the float32 scores fall."""
    bits = (scores + np.float32(0)).view(np.int32)  # adding zero turns -0 into 0
    return (bits ^ (~(bits >> 31) & 0x7FFFFFFF)).view(np.uint32)


def _keys(
    codes: np.ndarray,
    phrases: np.ndarray,
    slots: np.ndarray,
    lengths: np.ndarray | int,
    by_phrase: bool,
) -> np.ndarray:
    """Pack (score, phrase, image) or (phrase, score, image); the last two repeat by ``lengths``."""
    phrase_shift = _IMAGE_BITS + _SCORE_BITS * by_phrase
    keys = codes.astype(np.uint64)
    keys <<= _IMAGE_BITS + _PHRASE_BITS * (not by_phrase)
    keys |= np.repeat(phrases.astype(np.uint64) << phrase_shift | slots.astype(np.uint64), lengths)
    return keys


def _chunks(images: Sequence[Matches], level: int) -> Iterator[list[Matches]]:
    chunk: list[Matches] = []
    boxes = 0
    for image in progress(sorted(images, key=lambda m: m.order), f"Scoring level {level}"):
        chunk.append(image)
        boxes += int(image.lengths[in_level(image.levels, level)].sum())
        if boxes >= _CHUNK_BOXES or len(chunk) == (1 << _IMAGE_BITS) - 1:
            yield chunk
            chunk, boxes = [], 0
    if chunk:
        yield chunk


def count_above(
    images: Sequence[Matches], level: int, hits: Hits, phrase_order: PhraseOrder
) -> np.ndarray:
    """(2, hits): the boxes of ``images`` above each hit, over all phrases and within its own.

    ``hits.ties`` is not included. Counts over separate sets of images add up.
    """
    above = np.zeros((2, len(hits.scores)), np.int64)
    hit_codes, hit_phrases = _falling(hits.scores), phrase_order(hits.phrase_ids)
    zeros = np.zeros(len(hit_codes), np.uint64)
    # Looking keys up in their own order is several times faster.
    sorters = [np.argsort(_keys(hit_codes, hit_phrases, zeros, 1, bool(n))) for n in (0, 1)]
    for chunk in _chunks(images, level):
        release_free_memory()
        scores, ids, counts = [], [], []
        for image in chunk:
            asked = in_level(image.levels, level)
            scores.append(image.scores[np.repeat(asked, image.lengths)])
            ids.append(image.phrase_ids[asked])
            counts.append(image.lengths[asked])
        codes, lengths = _falling(np.concatenate(scores)), np.concatenate(counts)
        phrases = phrase_order(np.concatenate(ids))
        slots = np.repeat(np.arange(len(chunk)), list(map(len, ids)))
        hit_slots = np.searchsorted([image.order for image in chunk], hits.orders)
        for by_phrase, sorter in zip((False, True), sorters, strict=True):
            keys = _keys(codes, phrases, slots, lengths, by_phrase)
            keys.sort()
            wanted = _keys(hit_codes, hit_phrases, hit_slots, 1, by_phrase)
            above[int(by_phrase), sorter] += np.searchsorted(keys, wanted[sorter])
        per_phrase = np.bincount(phrases, lengths, len(phrase_order.ids)).astype(np.int64)
        above[1] -= offsets_of(per_phrase)[hit_phrases]
    return above
