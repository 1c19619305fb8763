"""Finding the place of each true box in the ranking of all boxes.

Average precision needs only one thing of that ranking: how many boxes stand above each true one.
Visual Genome's test set gives hundreds of millions of boxes, too many to sort at once, but few of
them are true. So the images are taken in chunks. A chunk's boxes are sorted, every true box is
looked up among them, and the counts of the chunks are added. For a true box that scores 0.6::

    chunk 1: 0.9  0.7  0.2    2 above it
    chunk 2: 0.8  0.6  0.1    1 above it, so it is the 4th of all

Boxes rank by falling score. Ties go by phrase id as text, then by image, then by place in the
query's list, as in the official evaluator. To sort fast, the first three are packed into one
64-bit key for each box. gAP ranks all boxes together and mAP each phrase's apart, so there are two
layouts::

    overall:    | score: 32 bits | phrase: 22 bits | image in the chunk: 10 bits |
    by phrase:  | phrase: 22 bits | score: 32 bits | image in the chunk: 10 bits |

The last tie, within one query's list, is counted beforehand as ``Hits.ties``.

    H: hits, the boxes that are true at some threshold, of all images
    K: the thresholds in ``DETECTION_IOUS``
    Q, N: the queries and the boxes of one chunk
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
_CHUNK_IMAGES = (1 << _IMAGE_BITS) - 1  # the last value is for hits in later images


class _KeyLayout(NamedTuple):
    """How far left each field lies in a key. The image is always rightmost."""

    score_shift: int
    phrase_shift: int


_OVERALL = _KeyLayout(score_shift=_IMAGE_BITS + _PHRASE_BITS, phrase_shift=_IMAGE_BITS)
_BY_PHRASE = _KeyLayout(score_shift=_IMAGE_BITS, phrase_shift=_IMAGE_BITS + _SCORE_BITS)


class Hits(NamedTuple):
    """Boxes that are true at some threshold."""

    scores: np.ndarray  # (H,) float32
    phrase_ids: np.ndarray  # (H,)
    orders: np.ndarray  # (H,) their images' places in the split
    ties: np.ndarray  # (H,) how many earlier boxes of the same query have the same score
    flags: np.ndarray  # (H, K) bool

    @classmethod
    def join(cls, parts: Sequence["Hits"]) -> "Hits":
        ints, flags = np.zeros(0, np.int64), np.zeros((0, len(DETECTION_IOUS)), bool)
        empty = cls(np.zeros(0, np.float32), ints, ints, ints, flags)  # in case there are no parts
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))


def hits_of(image: Matches, level: int) -> Hits:
    """One image's hits among the queries of ``level``."""
    query_starts = offsets_of(image.lengths)
    queries = np.searchsorted(query_starts, image.hits, side="right") - 1
    asked = in_level(image.levels[queries], level)
    hits, queries = image.hits[asked], queries[asked]

    # A hit's ties reach back to where its run of equal scores starts, but not out of its query.
    run_starts = np.concatenate([[0], np.flatnonzero(image.scores[1:] != image.scores[:-1]) + 1])
    own_run_starts = run_starts[np.searchsorted(run_starts, hits, side="right") - 1]
    ties = hits - np.maximum(own_run_starts, query_starts[queries])

    orders = np.full(len(hits), image.order)
    return Hits(image.scores[hits], image.phrase_ids[queries], orders, ties, image.hit_flags[asked])


class PhraseOrder:
    """Numbers phrase ids from 0, in their order as text: the id 10 comes before the id 2."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = np.unique(ids)
        if len(self.ids) >= 1 << _PHRASE_BITS:
            raise InputError(f"At most {(1 << _PHRASE_BITS) - 1:,} phrases can be scored at once.")
        self._numbers = np.argsort(np.argsort(self.ids.astype(str)))

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        return self._numbers[np.searchsorted(self.ids, ids)]


def _score_codes(scores: np.ndarray) -> np.ndarray:
    """Unsigned integers that rise as the float32 scores fall.

    Read as integers, the bits of negative floats already do that, and lie above all positive
    floats' bits. Those of positive floats rise with their value, so all but the sign are flipped.
    """
    bits = (scores + np.float32(0)).view(np.int32)  # adding zero turns -0 into 0
    flip = ~(bits >> 31) & 0x7FFFFFFF  # all 31 bits for a positive score, none for a negative one
    return (bits ^ flip).view(np.uint32)


class _Boxes(NamedTuple):
    """What keys are made of. The boxes of a query are adjacent, and share its phrase and image."""

    codes: np.ndarray  # (N,) from _score_codes
    phrases: np.ndarray  # (Q,) from PhraseOrder
    images: np.ndarray  # (Q,) places in the chunk
    lengths: np.ndarray  # (Q,) boxes of each query; or one count for all

    def keys(self, layout: _KeyLayout) -> np.ndarray:
        """(N,) uint64. A smaller key ranks higher."""
        shared = self.phrases.astype(np.uint64) << layout.phrase_shift
        shared |= self.images.astype(np.uint64)
        keys = self.codes.astype(np.uint64)
        keys <<= layout.score_shift
        keys |= np.repeat(shared, self.lengths)
        return keys


def _chunks(images: Sequence[Matches], level: int) -> Iterator[list[Matches]]:
    """The images in the order of the split, a few million boxes at a time."""
    chunk: list[Matches] = []
    boxes = 0
    for image in progress(sorted(images, key=lambda m: m.order), f"Scoring level {level}"):
        chunk.append(image)
        boxes += int(image.lengths[in_level(image.levels, level)].sum())
        if boxes >= _CHUNK_BOXES or len(chunk) == _CHUNK_IMAGES:
            yield chunk
            chunk, boxes = [], 0
    if chunk:
        yield chunk


def _boxes_of(chunk: list[Matches], level: int, phrase_order: PhraseOrder) -> _Boxes:
    """All boxes of the chunk's queries at ``level``, true or false."""
    scores, ids, lengths = [], [], []
    for image in chunk:
        asked = in_level(image.levels, level)
        scores.append(image.scores[np.repeat(asked, image.lengths)])
        ids.append(image.phrase_ids[asked])
        lengths.append(image.lengths[asked])
    return _Boxes(
        codes=_score_codes(np.concatenate(scores)),
        phrases=phrase_order(np.concatenate(ids)),
        images=np.repeat(np.arange(len(chunk)), list(map(len, ids))),
        lengths=np.concatenate(lengths),
    )


def count_above(
    images: Sequence[Matches], level: int, hits: Hits, phrase_order: PhraseOrder
) -> np.ndarray:
    """(2, H): how many boxes of ``images`` stand above each hit, overall and within its phrase.

    ``hits.ties`` is not included. The hits may come from other images too, and counts over
    separate sets of images add up, so each process can count its own.
    """
    above = np.zeros((2, len(hits.scores)), np.int64)
    wanted = _Boxes(
        codes=_score_codes(hits.scores),
        phrases=phrase_order(hits.phrase_ids),
        images=np.zeros(len(hits.scores), np.int64),
        lengths=np.array(1),
    )
    # Looking keys up in about their own order is several times faster.
    lookup_orders = {layout: np.argsort(wanted.keys(layout)) for layout in (_OVERALL, _BY_PHRASE)}
    for chunk in _chunks(images, level):
        release_free_memory()
        boxes = _boxes_of(chunk, level, phrase_order)
        # A hit of another chunk takes the place that its image would have in this one.
        places = np.searchsorted([image.order for image in chunk], hits.orders)
        wanted = wanted._replace(images=places)
        for counts, (layout, order) in zip(above, lookup_orders.items(), strict=True):
            keys = boxes.keys(layout)
            keys.sort()
            counts[order] += np.searchsorted(keys, wanted.keys(layout)[order])

        # The second layout also counted all boxes of the phrases that sort before the hit's own.
        per_phrase = np.bincount(boxes.phrases, boxes.lengths, len(phrase_order.ids))
        above[1] -= offsets_of(per_phrase.astype(np.int64))[wanted.phrases]
    return above
