"""Spelling correction that trusts the corpus more than the dictionary."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.progress import progress

_MIN_LENGTH = 3
_MAX_LENGTH = 24
# A word is common from this share of all words, or from the fixed count in a small corpus.
_COMMON_SHARE = 2e-5
_COMMON_COUNT = 10
# A correction must be this many times as frequent as the word that it replaces.
_ADVANTAGE = 2


def open_dictionary() -> Any:
    try:
        import enchant

        broker = enchant.Broker()
        broker.set_ordering("*", "aspell")  # it suggests 40 times faster than hunspell
        if broker.dict_exists("en_US"):
            return broker.request_dict("en_US")
    except (ImportError, OSError):
        pass
    raise InputError(
        "Spelling correction needs Enchant with an English dictionary. Install it with\n"
        "  sudo apt-get install libenchant-2-2 aspell-en    (macOS: brew install enchant)\n"
        "or switch correction off with --no-spelling."
    )


def _count_words(phrases: Sequence[str], counts: Sequence[int]) -> tuple[Counter, Counter]:
    """How often each lower-cased word occurs, and how often it is capitalized like a name."""
    words: Counter[str] = Counter()
    as_name: Counter[str] = Counter()
    for phrase, count in zip(phrases, counts, strict=True):
        lower = phrase.lower()
        for word in lower.split():
            words[word] += count
        # Capitals say nothing at the start, or where every word has one.
        if phrase[1:] != lower[1:] and any(map(str.islower, typed := phrase.split())):
            for word in typed[1:]:
                if word[0].isupper():
                    as_name[word.lower()] += count
    return words, as_name


def _count_split_words(phrases: Sequence[str], counts: Sequence[int], joined: set[str]) -> Counter:
    """How often two neighbouring words spell one of ``joined``, as 'tennis ball' does."""
    pairs: Counter[str] = Counter()
    for phrase, count in zip(phrases, counts, strict=True):
        for first, second in pairwise(phrase.lower().split()):
            if first + second in joined:
                pairs[f"{first} {second}"] += count
    return pairs


def _best_suggestion(word: str, suggestions: list[str], frequency: Counter) -> str | None:
    """The most frequent of the suggestions that are the fewest edits away."""
    from nltk import edit_distance

    reach = 1 if len(word) < 7 else 2
    ranked = [
        # A missing space is no edit: 'holdinga' is 'holding a', not 'holding'.
        (edit_distance(word, option.replace(" ", ""), 1, True), -frequency[option], option)
        for option in {suggestion.lower() for suggestion in suggestions}
        if frequency[option] >= _ADVANTAGE * frequency[word]
    ]
    return min(ranked)[2] if ranked and min(ranked)[0] <= reach else None


def find_corrections(
    phrases: Sequence[str], counts: Sequence[int], dictionary: Any
) -> dict[str, str]:
    """Map each misspelled word to its correction, in lower case.

    ``phrases`` are tidied, with their case, and ``counts`` says how often each occurs. Common
    words, short words, names and anything with a digit or a non-ASCII letter are left alone.
    """
    frequency, as_name = _count_words(phrases, counts)
    common = max(_COMMON_COUNT, _COMMON_SHARE * frequency.total())
    unknown = [
        word
        for word, count in frequency.items()
        if count < common
        and _MIN_LENGTH <= len(word) <= _MAX_LENGTH
        and word.isascii()
        and word.isalpha()
        and 2 * as_name[word] < count
        and not (dictionary.check(word) or dictionary.check(word.title()))
        and not dictionary.check(word.upper())
    ]
    frequency.update(_count_split_words(phrases, counts, set(unknown)))
    corrections = {}
    for word in progress(unknown, "Correcting spelling"):
        if best := _best_suggestion(word, dictionary.suggest(word), frequency):
            corrections[word] = best
    return corrections


def correct_phrase(phrase: str, corrections: dict[str, str]) -> str:
    words = phrase.split()
    if corrections.keys().isdisjoint(words):
        return phrase
    return " ".join(corrections.get(word, word) for word in words)
