"""Which pairs among many phrases pass a METEOR threshold.

Sparse products of word counts give an upper bound for all pairs at once. The bound is tight, so
little more than the pairs that really pass are aligned one by one.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise

import numpy as np
from scipy import sparse

from dbnet_mm.text.meteor_score import Sentence, combine, parse, score


def _occurrences(rows: Sequence[Sequence[Hashable]]) -> sparse.csr_array:
    """A 0/1 matrix with a column for each (item, repeat), so that products count shared items."""
    columns: dict[Hashable, int] = {}
    indices: list[int] = []
    offsets = [0]
    for row in rows:
        if len(set(row)) < len(row):
            row = [(item, n) if (n := row[:i].count(item)) else item for i, item in enumerate(row)]
        indices += [columns.setdefault(item, len(columns)) for item in row]
        offsets.append(len(indices))
    ones = np.ones(len(indices), np.float32)
    return sparse.csr_array((ones, indices, offsets), shape=(len(rows), len(columns) + 1))


def _upper_bound(sentences: list[Sentence], first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """For each pair (first[i], second[i]), a value that neither direction's METEOR exceeds."""
    anchors = slice(first.max() + 1)

    def shared(left: sparse.csr_array, right: sparse.csr_array) -> np.ndarray:
        return (left[anchors] @ right.T).toarray()[first, second]

    stems = _occurrences([s.stems for s in sentences])
    bigrams = _occurrences([list(pairwise(s.stems)) for s in sentences])
    # A stem that any phrase here uses as a content word may match as one.
    heaviest = np.zeros(stems.shape[1], np.float32)
    content = {
        stem for s in sentences for stem, w in zip(s.stems, s.weights, strict=True) if w > 0.5
    }
    heaviest[stems.indices] = [0.75 if t in content else 0.25 for s in sentences for t in s.stems]
    weighted = stems.copy()
    weighted.data = heaviest[stems.indices]

    matches, matched_weight = shared(stems, stems), shared(weighted, stems) + 1e-9
    chunks = np.maximum(matches - shared(bigrams, bigrams), 1)
    lengths = np.diff(stems.indptr)
    whole = (chunks == 1) & (matches == lengths[first]) & (matches == lengths[second])
    fragmentation = np.where(whole, 0, chunks / np.maximum(matches, 1))
    totals = np.array([sum(s.weights) or 1 for s in sentences], np.float32)
    shares = matched_weight / totals[first], matched_weight / totals[second]
    # Recall weighs most, so the larger direction is the one with the larger share as recall.
    return combine(np.minimum(*shares), np.maximum(*shares), fragmentation)


def similar_pairs(phrases: Sequence[str], wanted: np.ndarray, threshold: float) -> np.ndarray:
    """Whether METEOR, in its larger direction, is above ``threshold``.

    ``wanted`` (A, T) marks the pairs to decide between the first A phrases and all T. The result
    has its shape, and is False elsewhere.
    """
    similar = np.zeros_like(wanted)
    first, second = wanted.nonzero()
    if not len(first):
        return similar
    sentences = list(map(parse, phrases))
    hopeful = _upper_bound(sentences, first, second) > threshold - 1e-5
    decided: dict[tuple[int, int], bool] = {}
    for i, j in zip(first[hopeful].tolist(), second[hopeful].tolist(), strict=True):
        pair = min(i, j), max(i, j)
        if pair not in decided:
            a, b = sentences[i], sentences[j]
            decided[pair] = a is b or score(a, b) > threshold or score(b, a) > threshold
        similar[i, j] = decided[pair]
    return similar
