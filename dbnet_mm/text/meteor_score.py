"""METEOR 1.5 for English with exact and stem matches (Denkowski and Lavie, 2014)."""

import heapq
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

from dbnet_mm.text.normalize import words_of

FUNCTION_WORDS = frozenset(
    """a about after all also an and are as at be been but by can could first for from had has
    have he her his i if in into is it its last more new no not of on one or other out over people
    s said she so some than that the their there they this time to two up was we were what when
    which who will with would year years you 's 't""".split()
)
_STEM_MATCH = 0.6
_BEAM = 64


class Sentence(NamedTuple):
    words: list[str]
    stems: list[str]
    weights: list[float]


@cache
def _stemmer() -> Callable[[str], str]:
    from nltk.stem.snowball import EnglishStemmer  # slow to import, and inference never stems

    return EnglishStemmer().stem


@lru_cache(maxsize=1 << 17)
def _stem(word: str) -> str:
    return _stemmer()(word)


def parse(phrase: str) -> Sentence:
    words = words_of(phrase)
    weights = [0.25 if word in FUNCTION_WORDS else 0.75 for word in words]
    return Sentence(words, list(map(_stem, words)), weights)


def align(hypothesis: list[str], reference: list[str]) -> tuple[tuple[tuple[int, int], ...], int]:
    """Match equal stems: the most matches, then the fewest chunks, then the least distance.

    Returns the matched (hypothesis, reference) positions and the number of chunks. A beam bounds
    the work on repeated words.
    """
    places: dict[str, list[int]] = {}
    for j, stem in enumerate(reference):
        places.setdefault(stem, []).append(j)
    remaining = Counter(hypothesis)
    # (used reference positions as bits, position that would extend the chunk)
    #   -> (chunks, distance, matches)
    beam: dict[tuple[int, int], tuple[int, int, tuple[tuple[int, int], ...]]]
    beam = {(0, -1): (0, 0, ())}
    for i, stem in enumerate(hypothesis):
        remaining[stem] -= 1
        grown: dict[tuple[int, int], Any] = {}
        for (used, follows), (chunks, distance, matches) in beam.items():
            free = [j for j in places.get(stem, ()) if not used >> j & 1]
            steps = [
                (
                    (used | 1 << j, j + 1),
                    (chunks + (j != follows), distance + abs(i - j), (*matches, (i, j))),
                )
                for j in free
            ]
            if remaining[stem] >= len(free):  # later words can still take every free match
                steps.append(((used, -1), (chunks, distance, matches)))
            for state, path in steps:
                if state not in grown or path < grown[state]:
                    grown[state] = path
        if len(grown) > _BEAM:
            grown = dict(heapq.nsmallest(_BEAM, grown.items(), key=lambda item: item[1]))
        beam = grown
    chunks, _, matches = min(beam.values())
    return matches, chunks


def combine(precision: Any, recall: Any, fragmentation: Any) -> Any:
    """METEOR's formula, for floats or arrays."""
    mean = precision * recall / (0.85 * precision + 0.15 * recall)
    return mean * (1 - 0.6 * fragmentation**0.2)


def score(hypothesis: Sentence, reference: Sentence) -> float:
    matches, chunks = align(hypothesis.stems, reference.stems)
    if not matches:
        return 0.0
    precision = recall = 0.0
    for i, j in matches:
        match = 1.0 if hypothesis.words[i] == reference.words[j] else _STEM_MATCH
        precision += match * hypothesis.weights[i]
        recall += match * reference.weights[j]
    whole = chunks == 1 and len(matches) == len(hypothesis.words) == len(reference.words)
    return combine(
        precision / sum(hypothesis.weights),
        recall / sum(reference.weights),
        0.0 if whole else chunks / len(matches),
    )


def meteor(hypothesis: str, reference: str) -> float:
    """METEOR of two phrases, from 0 to 1. Case and punctuation are ignored."""
    return score(parse(hypothesis), parse(reference))
