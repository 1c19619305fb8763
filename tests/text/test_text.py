import csv
import json
import random
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import reference_file

from dbnet_mm.models import RegionTextAssigner
from dbnet_mm.models.structures import PhraseBatch
from dbnet_mm.text import meteor, normalize_phrase
from dbnet_mm.text.alphabet import ALPHABET, encode_characters, why_unreadable
from dbnet_mm.text.similarity import similar_pairs
from dbnet_mm.text.spelling import find_corrections, open_dictionary
from dbnet_mm.text.stuff import is_stuff
from dbnet_mm.utils.errors import InputError


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("  Two  Dogs, running. ", "two dogs , running"),
        ("two dogs .", "two dogs"),
        ("man\u2019s T-shirt!", "man's t-shirt !"),
        ("3.5 at 10:30, gate 7.", "3.5 at 10:30 , gate 7"),
        ("red,white\tand\u00a0blue", "red , white and blue"),
        ("Cafe\u0301", "café"),
        ("\x1b[32ma dog\x1b[0m\x00", "a dog"),
        ("...", ""),
    ],
)
def test_normalizing(typed, expected):
    assert normalize_phrase(typed) == expected == normalize_phrase(expected)


def test_alphabet_has_the_authors_order():
    assert len(ALPHABET) == 74
    assert [ALPHABET.index(c) for c in "0a!.:[{ \t\f"] == [0, 10, 36, 49, 51, 58, 64, 68, 69, 73]


def test_phrases_repeat_to_fill_the_input():
    rows = encode_characters(["A cat", "café.", "a 猫 b"], 19)
    assert ["".join(ALPHABET[i] for i in row) for row in rows] == [
        "a cat . a cat . a c",
        "cafe . cafe . cafe ",
        "a b . a b . a b . a",
    ]


def test_unreadable_phrases():
    assert why_unreadable("Straße café", 256) is None
    assert why_unreadable("x" * 256, 256) is None
    assert "257 characters" in why_unreadable("x" * 257, 256)
    assert "猫" in why_unreadable("red 猫", 256)


def test_meteor_by_hand():
    assert meteor("A white bus.", "a white bus") == 1
    assert meteor("red car", "blue sky") == meteor("", "sky") == 0
    # P = R = (0.25 + 0.75) / 1.75, and one chunk of two matches.
    assert meteor("a white bus", "a white table") == pytest.approx(4 / 7 * (1 - 0.6 * 0.5**0.2))
    assert meteor("dogs", "dog") == pytest.approx(0.6)
    assert meteor("dog " * 50, "dog " * 50) == 1


def test_meteor_equals_the_java_program():
    with reference_file("cases/meteor_pairs.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    ours = [meteor(row["hypothesis"], row["reference"]) for row in rows]
    assert ours == pytest.approx([float(row["score"]) for row in rows], abs=1e-6)


@pytest.mark.parametrize("threshold", [0.1, 0.3, 0.6])
def test_batched_similarity_equals_meteor_pair_by_pair(threshold):
    rng = random.Random(0)
    words = "a the on dog dogs red be being man run running ,".split()
    phrases = [" ".join(rng.choices(words, k=rng.randint(1, 7))) for _ in range(70)]
    expected = [
        [max(meteor(a, b), meteor(b, a)) > threshold for b in phrases] for a in phrases[:30]
    ]
    assert similar_pairs(phrases, np.ones((30, 70), bool), threshold).tolist() == expected


def test_the_assigner_passes_the_papers_share_of_pairs():
    counts = Counter()
    for file in reference_file("data/vg_phrases").glob("*.json"):
        for entry in json.loads(file.read_text()):
            phrases = entry.get("phrases") or [r["phrase"] for r in entry.get("regions", [])]
            counts.update(map(normalize_phrase, phrases))
    texts = random.Random(0).sample(sorted(p for p, n in counts.items() if n > 1), 2500)
    own = torch.ones(1, len(texts), dtype=torch.bool)
    similar = RegionTextAssigner().similar(PhraseBatch(texts, own, ~own)).fill_diagonal_(False)
    assert 0.0022 < similar.float().mean() < 0.0030


@pytest.fixture
def dictionary():
    try:
        return open_dictionary()
    except InputError:
        pytest.skip("Enchant is not installed")


def test_spelling_follows_the_corpus(dictionary):
    corpus = {
        "a brown giraffe": 30,
        "a tennis ball": 9,
        "a kiteboard in the street": 40,  # not in the dictionary, but common
        "a bron dog": 1,
        "a brown girafe": 1,
        "a tennisball": 1,
        "a sign for Stret motors": 1,
        "plate str33t": 1,
    }
    assert find_corrections(list(corpus), list(corpus.values()), dictionary) == {
        "bron": "brown",
        "girafe": "giraffe",
        "tennisball": "tennis ball",
    }


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("chrome fauce", {"fauce": "faucet"}),  # though 'face' is far more frequent
        ("smiling fauce", {"fauce": "face"}),
        ("holdinga kayak", {"holdinga": "holding a"}),
        ("a fauce", {}),  # both fit
        ("zebra fauce", {}),  # neither was seen there
        ("a kayaker", {}),
        ("a lense", {}),
    ],
)
def test_spelling_needs_a_clear_case_from_the_context(dictionary, typed, expected):
    corpus = {"smiling face": 300, "chrome faucet": 20, "a face": 20, "a faucet": 20}
    corpus |= {"holding a kayak": 20, "a dense": 20, "zebra": 20, "other words": 5000, typed: 1}
    assert find_corrections(list(corpus), list(corpus.values()), dictionary) == expected


def test_missing_enchant_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "enchant", None)
    with pytest.raises(InputError, match="apt-get install libenchant-2-2 aspell-en"):
        open_dictionary()


def test_stuff():
    assert is_stuff("the sky is blue") and is_stuff("white clouds in the sky")
    assert not is_stuff("a kite in the sky") and not is_stuff("the blue")
