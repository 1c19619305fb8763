"""The 74 symbols that the character CNN reads."""

import string
import unicodedata
from collections.abc import Sequence

import numpy as np

from dbnet_mm.text.normalize import normalize_phrase

ALPHABET = string.digits + string.ascii_lowercase + string.punctuation + " \t\n\r\v\f"

_SYMBOLS = frozenset(ALPHABET)
_INDEX = bytes.maketrans(ALPHABET.encode(), bytes(range(len(ALPHABET))))
_LIGATURES = str.maketrans({"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "\u2044": "/"})


def _without_accents(phrase: str) -> str:
    phrase = normalize_phrase(phrase)
    if phrase.isascii():
        return phrase
    letters = unicodedata.normalize("NFKD", phrase).translate(_LIGATURES)
    return "".join(c for c in letters if not unicodedata.combining(c))


def why_unreadable(phrase: str, length: int) -> str | None:
    """The reason why ``length`` symbols cannot hold the whole phrase, if there is one."""
    text = _without_accents(phrase)
    if not _SYMBOLS.issuperset(text):
        unknown = "".join(dict.fromkeys(c for c in text if c not in _SYMBOLS))
        return f"the model's alphabet lacks {unknown!r}"
    if len(text) > length:
        return f"it has {len(text)} characters and the model reads {length}"
    return None


def encode_characters(phrases: Sequence[str], length: int) -> np.ndarray:
    """Symbol indices (T, length), uint8: each phrase gets a full stop and repeats to the end.

    ``'A cat'`` is read as ``'a cat . a cat . a c'``. Unknown symbols are left out.
    """
    rows = bytearray()
    for phrase in phrases:
        text = _without_accents(phrase)
        if not _SYMBOLS.issuperset(text):
            text = " ".join("".join(filter(_SYMBOLS.__contains__, text)).split())
        unit = f"{text} . ".encode()
        rows += (unit * (length // len(unit) + 1))[:length]
    return np.frombuffer(rows.translate(_INDEX), np.uint8).reshape(len(phrases), length)
