import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from dbnet_mm.text.wordings import TowerInput, bare_phrase, encode_for_towers, split_place


@pytest.mark.parametrize(
    ("phrase", "bare"),
    [
        ("Dog", "dog"),
        (" A  dog. ", "dog"),
        ("the dog!", "dog"),
        ("An apple", "apple"),
        ("狗。", "狗"),
        ("theatre", "theatre"),
        ("the letter A", "letter a"),
        ("A", "a"),
        ("a St. Bernard.", "st. bernard"),
    ],
)
def test_bare_phrase(phrase, bare):
    assert bare_phrase(phrase) == bare


@pytest.mark.parametrize(
    ("phrase", "thing", "places"),
    [
        ("dog on the left", "dog", {"left"}),
        ("dog that is on the right-hand side of the photo", "dog", {"right"}),
        ("cup in the upper left corner", "cup", {"top", "left"}),
        ("man in the centre", "man", {"middle"}),
        ("leftmost car", "car", {"left"}),
        ("bottom right window", "window", {"bottom", "right"}),
        ("left zebra", "zebra", {"left"}),
    ],
)
def test_a_place_is_split_off(phrase, thing, places):
    assert split_place(phrase) == (thing, places)


@pytest.mark.parametrize(
    "phrase",
    ["left hand", "top hat", "right whale", "dog to the left of the tree", "leftovers", "left"],
)
def test_other_uses_of_those_words_are_left_alone(phrase):
    assert split_place(phrase) == (phrase, set())


def test_tokens_by_hand():
    tokenizer = Tokenizer(models.WordLevel({"end": 1, "a": 2, "big": 3, "dog": 4, "{}": 5}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("$A end", None, [("end", 1)])
    towers = [TowerInput(tokenizer, ["{}", "a {}"], 3), TowerInput(tokenizer, ["{}"], 4)]
    phrases = ["The dog on the right.", "big dog", "big big dog", "{}"]
    assert encode_for_towers(phrases, towers, True).tolist() == [
        [4, 1, 0, 2, 4, 1, 4, 1, 0, 0, 0, 1, 0, 0, 0],
        [3, 4, 1, 3, 4, 1, 3, 4, 1, 0, 0, 0, 0, 0, 0],  # the wording gives way
        [3, 3, 1, 3, 3, 1, 3, 3, 4, 1, 0, 0, 0, 0, 0],  # and then the phrase's end
        [5, 1, 0, 2, 5, 1, 5, 1, 0, 0, 0, 0, 0, 0, 0],
    ]
