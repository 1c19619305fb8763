"""The one spelling of a phrase under which it is counted, compared and encoded."""

import re
import unicodedata

_TYPOGRAPHY = str.maketrans(
    {
        **dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
        **dict.fromkeys("\u00ad\u200b\ufeff"),
    }
)
# Apostrophes and hyphens stay in their words, and separators in their numbers.
_PUNCTUATION = re.compile(r"""[!"#$%&()*+/;<=>?@\[\\\]^`{|}~]|[.,:](?:(?!\d)|(?<!\d.))""")
_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f]")  # colour codes, padding
_WORD = re.compile(r"'[st]\b|[^\W_]+")


def tidy_phrase(text: str) -> str:
    """Split punctuation from words, squeeze white space and drop final stops. Keeps case."""
    if not text.isprintable():
        text = _CONTROLS.sub("", text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.translate(_TYPOGRAPHY))
    return " ".join(_PUNCTUATION.sub(r" \g<0> ", text).split()).rstrip(". ")


def normalize_phrase(text: str) -> str:
    """``' Two  Dogs, running.'`` becomes ``'two dogs , running'``."""
    return tidy_phrase(text).lower()


def words_of(phrase: str) -> list[str]:
    """Lower-case words without punctuation; ``'s`` and ``'t`` are words of their own."""
    return _WORD.findall(phrase.lower())
