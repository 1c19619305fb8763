"""From a phrase as it was typed to the tokens that a composition of text towers reads.

An exported model needs this too, so it imports nothing but ``numpy`` and ``tokenizers``.
"""

import json
import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

PLACES = ("left", "right", "top", "bottom", "middle")

_ARTICLE = re.compile(r"^(?:an?|the) (?=.*\w)")
_PLACE_OF_WORD = {"upper": "top", "lower": "bottom", "centre": "middle", "center": "middle"}
_PLACE_WORD = "|".join([*PLACES, *_PLACE_OF_WORD])
# "dog on the left", but not "dog on the left of the tree", which is about the tree.
_PLACE_AFTER = re.compile(
    rf",? (?:that is |which is )?(?:on|at|to|in) the (?:far |very )?"
    rf"(?P<place>(?:(?:{_PLACE_WORD})[ -])?(?:{_PLACE_WORD}))(?:[ -]hand)?"
    r"(?: (?:side|corner|half|edge))?(?: of the (?:photo|picture|image|frame))?$"
)
# "left dog", but not "left hand", which is its owner's left, and not "top hat".
_PLACE_BEFORE = re.compile(
    r"^(?P<place>(?:left|right|top|bottom)[ -]?most|(?:(?:top|bottom|upper|lower)[ -])?"
    r"(?:left|right)(?! (?:hand|arm|leg|foot|eye|ear|shoulder|elbow|wrist|knee|ankle|wing|paw"
    r"|lung|kidney|ventricle|atrium|shoe|glove|turn|arrow|angle|triangle|whale|of|side)s?\b)) "
)


def bare_phrase(phrase: str) -> str:
    """The phrase in lower case, without a leading English article or closing punctuation."""
    text = " ".join(unicodedata.normalize("NFKC", phrase).lower().split())
    return _ARTICLE.sub("", text.rstrip(" .,;!?。") or text)


def split_place(phrase: str) -> tuple[str, set[str]]:
    """A bare phrase's thing, and which of ``PLACES`` in the photo it asks for."""
    match = _PLACE_AFTER.search(phrase) or _PLACE_BEFORE.search(phrase)
    if not match:
        return phrase, set()
    places = {_PLACE_OF_WORD.get(word, word) for word in re.findall(_PLACE_WORD, match["place"])}
    return phrase[: match.start()] + phrase[match.end() :], places


class TowerInput(NamedTuple):
    """How one tower reads a phrase."""

    tokenizer: Any  # a tokenizers.Tokenizer that neither pads nor cuts, and ends with a marker
    wordings: Sequence[str]  # each has {} where the phrase goes
    length: int  # the tower's places, markers included

    def encode(self, things: Sequence[str]) -> np.ndarray:
        """(T, wordings x length), padded with zeros."""
        tokens = np.zeros((len(things), len(self.wordings), self.length), np.int64)
        for column, wording in enumerate(self.wordings):
            worded = self.tokenizer.encode_batch([wording.replace("{}", t) for t in things])
            for row, encoding in enumerate(worded):
                ids = encoding.ids
                if len(ids) > self.length:  # the wording gives way before the phrase does
                    ids = self.tokenizer.encode(things[row]).ids
                ids = ids[:-1][: self.length - 1] + ids[-1:]
                tokens[row, column, : len(ids)] = ids
        return tokens.reshape(len(things), len(self.wordings) * self.length)


def things_and_places(phrases: Sequence[str], with_places: bool) -> tuple[list[str], np.ndarray]:
    """What the towers read of each phrase, and (T, places) flags: none without ``with_places``."""
    bare = [bare_phrase(phrase) for phrase in phrases]
    if not with_places:
        return bare, np.zeros((len(bare), 0), np.int64)
    parts = [split_place(phrase) for phrase in bare]
    flags = [[place in asked for place in PLACES] for _, asked in parts]
    return [thing for thing, _ in parts], np.array(flags, np.int64).reshape(-1, len(PLACES))


def encode_for_towers(
    phrases: Sequence[str], towers: Sequence[TowerInput], with_places: bool
) -> np.ndarray:
    """(T, L) int64: each tower's wordings side by side, then the flags of the places."""
    things, places = things_and_places(phrases, with_places)
    return np.hstack([*(tower.encode(things) for tower in towers), places])


def exported_tokenizer(folder: str | os.PathLike[str]) -> Callable[[Sequence[str]], np.ndarray]:
    """The function from phrases to ``tokens`` for the composed model exported to ``folder``."""
    from tokenizers import Tokenizer

    settings = json.loads(Path(folder, "export.json").read_text(encoding="utf-8"))
    towers = [
        TowerInput(Tokenizer.from_file(str(Path(folder, t["file"]))), t["wordings"], t["length"])
        for t in settings["towers"]
    ]
    read_whole = [
        t for t, own in zip(towers, settings["towers"], strict=True) if not own["may_cut"]
    ]

    def tokenize(phrases: Sequence[str]) -> np.ndarray:
        for thing in things_and_places(phrases, settings["places"])[0]:
            if any(len(tower.tokenizer.encode(thing)) > tower.length for tower in read_whole):
                raise ValueError(f"{thing!r} is longer than the model reads.")
        return encode_for_towers(phrases, towers, settings["places"])

    return tokenize
