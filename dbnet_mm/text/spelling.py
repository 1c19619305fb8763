"""Spelling correction that trusts the corpus more than the dictionary.

The dictionary says which words are suspect, and what they could be. The corpus decides: an option
must fit between the word's neighbours far better than all others, or the word stays as it is.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.progress import progress

_MIN_LENGTH = 3
_MAX_LENGTH = 24
# A word is common from this share of all words, or from the fixed count in a small corpus.
_COMMON_SHARE = 2e-5
_COMMON_COUNT = 10
# A correction must be this many times as frequent as the word that it replaces.
_ADVANTAGE = 2
_LONG_WORD = 7  # from this length a word may be two edits from its correction, not just one
_EDIT_CHANCE = 0.003  # how much less likely each edit makes an option
_CERTAINTY = 0.9  # the best option's least share of all options' chances
_ENDINGS = ("s", "ed", "er", "ers", "y", "less")
_CONTEXTS = 5
_SMOOTHING = 50  # a word's own pairs outweigh overall frequency once it has occurred this often
_UNSEEN_COUNT = 0.5
_EDGE = ""  # stands before and after each phrase

Option = tuple[str, ...]  # one word, or two that were run together
Pair = tuple[str, str]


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


def _is_derived(word: str, dictionary: Any) -> bool:
    """Whether a known word and an ending make ``word``, as with 'kayaker' and 'paver'."""
    stems = (word.removesuffix(ending) for ending in _ENDINGS if word.endswith(ending))
    return any(len(s) >= _MIN_LENGTH and any(map(dictionary.check, (s, f"{s}e"))) for s in stems)


def _unknown_words(words: Counter, as_name: Counter, dictionary: Any) -> list[str]:
    common = max(_COMMON_COUNT, _COMMON_SHARE * words.total())
    return [
        word
        for word, count in words.items()
        if count < common
        and _MIN_LENGTH <= len(word) <= _MAX_LENGTH
        and word.isascii()
        and word.isalpha()
        and 2 * as_name[word] < count
        and not any(map(dictionary.check, (word, word.title(), word.upper())))
        and not _is_derived(word, dictionary)
    ]


def _options(word: str, words: Counter, dictionary: Any) -> dict[Option, int]:
    """What may have been meant, each with its number of edits. A missing space is one edit."""
    from nltk import edit_distance

    reach = 1 if len(word) < _LONG_WORD else 2
    options: dict[Option, int] = {}
    for suggestion in map(str.lower, dictionary.suggest(word)):
        # An edit changes at most one letter, which rules out most suggestions cheaply.
        changed = max(len(set(word) - set(suggestion)), len(set(suggestion) - set(word)))
        if " " not in suggestion and max(changed, abs(len(suggestion) - len(word))) <= reach:
            shared = len(commonprefix([word, suggestion]))
            edits = edit_distance(word[shared:], suggestion[shared:], transpositions=True)
            if edits <= reach:
                options[suggestion,] = edits
    for cut in range(1, len(word)):
        halves = word[:cut], word[cut:]
        if all(words[half] and dictionary.check(half) for half in halves):
            options[halves] = 1
    return options


def _contexts(phrases: Sequence[str], unknown: set[str]) -> dict[str, list[Pair]]:
    """The words before and after each unknown word, in its first few phrases."""
    contexts: dict[str, list[Pair]] = defaultdict(list)
    for phrase in phrases:
        if not unknown.isdisjoint(words := phrase.lower().split()):
            padded = [_EDGE, *words, _EDGE]
            for before, word, after in zip(padded, words, padded[2:], strict=False):
                if word in unknown and len(contexts[word]) < _CONTEXTS:
                    contexts[word].append((before, after))
    return contexts


def _count_pairs(phrases: Sequence[str], counts: Sequence[int], wanted: set[Pair]) -> Counter:
    pairs: Counter[Pair] = Counter()
    for phrase, count in zip(phrases, counts, strict=True):
        for pair in wanted.intersection(pairwise([_EDGE, *phrase.lower().split(), _EDGE])):
            pairs[pair] += count
    return pairs


class _Corpus(NamedTuple):
    """Counts of words, and of the neighbouring words that matter."""

    words: Counter
    pairs: Counter
    total: int

    def chance(self, words: Sequence[str]) -> float:
        """How likely the other words are to follow the first, by a smoothed model of pairs."""
        result = 1.0
        for first, second in pairwise(words):
            anywhere = (self.words[second] + _UNSEEN_COUNT) / self.total
            after_first = self.pairs[first, second] + _SMOOTHING * anywhere
            result *= after_first / (self.words[first] + _SMOOTHING)
        return result

    def has_seen(self, option: Option, contexts: list[Pair]) -> bool:
        """Whether the option occurs elsewhere beside one of the same words."""
        if len(option) == 2:
            return self.pairs[option] > 0
        beside = (pair for before, after in contexts for pair in pairwise((before, *option, after)))
        return any(self.pairs[pair] for pair in beside if _EDGE not in pair)


def _best_option(
    word: str, options: dict[Option, int], contexts: list[Pair], corpus: _Corpus
) -> str | None:
    """The likeliest option in the word's contexts, unless there is reason to doubt it."""
    chances = {
        option: _EDIT_CHANCE**edits
        * sum(corpus.chance((before, *option, after)) for before, after in contexts)
        for option, edits in options.items()
    }
    best = max(chances, key=chances.__getitem__)
    text = " ".join(best)
    is_clear = chances[best] >= _CERTAINTY * sum(chances.values())
    is_usual = min(corpus.words[part] for part in best) >= _ADVANTAGE * corpus.words[word]
    # The first letter may be swapped, dropped or doubled, but 'lense' is hardly 'dense'.
    starts_alike = text[0] in word[:2] or text[1:2] == word[0]
    if is_clear and is_usual and starts_alike and corpus.has_seen(best, contexts):
        return text
    return None


def find_corrections(
    phrases: Sequence[str], counts: Sequence[int], dictionary: Any
) -> dict[str, str]:
    """Map each misspelled word to its correction, in lower case.

    ``phrases`` are tidied, with their case, and ``counts`` says how often each occurs. Common
    words, short words, names and anything with a digit or a non-ASCII letter are left alone.
    """
    words, as_name = _count_words(phrases, counts)
    unknown = progress(_unknown_words(words, as_name, dictionary), "Correcting spelling")
    options = {word: found for word in unknown if (found := _options(word, words, dictionary))}
    contexts = _contexts(phrases, set(options))
    wanted = {
        pair
        for word in options
        for option in options[word]
        if all(words[part] for part in option)
        for before, after in contexts[word]
        for pair in pairwise((before, *option, after))
    }
    words[_EDGE] = sum(counts)
    corpus = _Corpus(words, _count_pairs(phrases, counts, wanted), words.total())
    best = {word: _best_option(word, options[word], contexts[word], corpus) for word in options}
    return {word: text for word, text in best.items() if text}


def correct_phrase(phrase: str, corrections: dict[str, str]) -> str:
    words = phrase.split()
    if corrections.keys().isdisjoint(words):
        return phrase
    return " ".join(corrections.get(word, word) for word in words)
