import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import noise, write, write_tiny_composition
from torch.nn import functional as F

from dbnet_mm import PhraseInferencer
from dbnet_mm.models import OwlViTRegionPathway, OwlViTTextEncoder, SiglipTextEncoder
from dbnet_mm.models.pretrained import PretrainedTower, TextTower
from dbnet_mm.models.regions.composed import place_channels
from dbnet_mm.storage.model_folder import open_model, save_model
from dbnet_mm.utils.errors import InputError

PHRASES = ["a red square", "Hund", "狗 on the left"]


def logits_of(name, phrases=PHRASES, precision="fp32"):
    finder = PhraseInferencer(name, "cpu", precision)
    return finder.score(finder.encode_regions(noise(90, 70)), finder.encode_phrases(phrases))


def edited(source, part, **settings):
    card = json.loads(Path(source).read_text())
    card["model"][part] |= settings
    return write(Path("edited.json"), card)


def open_towers(finder):
    towers = [m for m in finder.model.modules() if isinstance(m, PretrainedTower)]
    return {"text" if isinstance(t, TextTower) else "image" for t in towers if t.is_open}


@torch.no_grad()
def test_the_logit_is_the_sum_that_the_settings_describe(tiny_towers, tiny_owlvit, tiny_siglip):
    owl, siglip = OwlViTTextEncoder(str(tiny_owlvit)), SiglipTextEncoder(str(tiny_siglip))
    towers = [
        {"encoder": {"type": type(tower).__name__, "pretrained": tower.pretrained}}
        for tower in (owl, siglip)
    ]
    towers[0] |= {"wordings": [["{}", 1], ["a {}", 3]], "generality": 4}
    name = edited(tiny_towers, "text_encoder", towers=towers, bridge=None, scale=2, offset=-1)

    def pooled(phrase):
        bare, worded = owl.embed(owl.tokenize([phrase, f"a {phrase}"]))
        return F.normalize(bare + 3 * worded, dim=0)

    general = F.normalize(sum(map(pooled, ["something", "thing", "object"])), dim=0)
    features = PhraseInferencer(name, "cpu", "fp32").encode_regions(noise(90, 70)).features[0]
    alone = PhraseInferencer(tiny_owlvit, "cpu", "fp32").encode_regions(noise(90, 70)).features[0]
    expected = alone[:, :-1] @ pooled("dog") + alone[:, -1] + 4 * pooled("dog") @ general
    (only_word,) = OwlViTRegionPathway(str(tiny_owlvit)).words()
    word = alone[:, :-1] @ only_word + alone[:, -1]
    expected += word - 0.7 * word.max()
    expected += features[:, 33:57] @ siglip(siglip.tokenize(["dog"]))[0] + features[:, 58]
    torch.testing.assert_close(logits_of(name, ["The dog on the right."])[0, 0], 2 * expected - 1)


def test_articles_case_and_full_stops_change_nothing_nor_do_other_phrases(tiny_towers, monkeypatch):
    monkeypatch.setenv("DBNET_MM_PHRASE_CACHE_MB", "0")
    logits = logits_of(tiny_towers, ["dog", "a dog", "The Dog", "dog.", "a much longer phrase"])[0]
    torch.testing.assert_close(logits[:4], logits_of(tiny_towers, ["dog"])[0].expand(4, -1))
    assert not torch.allclose(logits[0], logits[4], atol=0.01)


def test_a_place_only_lowers_boxes_outside_it():
    boxes = torch.tensor([[0.0, 0.0, 0.2, 1.0], [0.5, 0.8, 0.7, 1.0]])
    expected = [[0, 17 / 30, 1 / 6, 1 / 6, 0.35], [8 / 30, 2 / 30, 17 / 30, 0, 0.05]]
    torch.testing.assert_close(place_channels(boxes), -torch.tensor(expected))


def test_a_crops_features_can_be_placed_in_the_whole_photo(tiny_towers):
    finder = PhraseInferencer(tiny_towers, "cpu", "fp32")
    boxes, features, _ = finder.encode_regions(noise(90, 70))
    shares = boxes / torch.tensor([90, 70, 90, 70])
    torch.testing.assert_close(finder.model.relocate(features, shares), features)
    moved = finder.model.relocate(features, shares / 4)  # the top left of a larger photo
    assert torch.equal(moved[..., :-5], features[..., :-5])
    assert (moved[..., -5] == 0).all() and (moved[..., -4] < 0).all()


def test_length_is_bounded_by_the_tower_that_reads_most_if_there_is_a_bridge(tiny_towers):
    first, second = logits_of(tiny_towers, ["x" * 62 + "a", "x" * 62 + "b"])[0]
    assert not torch.allclose(first, second)
    with pytest.raises(InputError, match="64 tokens and the model reads 63"):
        logits_of(tiny_towers, ["x" * 64])
    with pytest.raises(InputError, match="31 tokens and the model reads 30"):
        logits_of(edited(tiny_towers, "text_encoder", bridge=None), ["x" * 31])


def test_a_cut_phrase_does_not_become_readable_by_being_encoded(tiny_towers):
    PhraseInferencer(tiny_towers).model.encode_phrases(["y" * 70])
    with pytest.raises(InputError, match="70 tokens"):
        PhraseInferencer(tiny_towers).encode_phrases("y" * 70)


@pytest.mark.parametrize("first", ["tiny_owlvit", "tiny_owlv2"])
def test_a_model_folder_stands_alone(first, request, tiny_siglip, tmp_path):
    copies = [
        shutil.copytree(folder, tmp_path / "published" / folder.name)
        for folder in (request.getfixturevalue(first), tiny_siglip)
    ]
    name = write_tiny_composition(tmp_path / "published/towers.json", *copies)
    stored, before = open_model(name), logits_of(name)
    save_model("saved", stored.build(), stored.card)
    shutil.rmtree("published")
    shutil.move("saved", "moved")
    torch.testing.assert_close(logits_of("moved"), before)
    stored = open_model("moved/model.json")
    save_model("again", stored.build(), stored.card)
    torch.testing.assert_close(logits_of("again"), before)


def test_a_call_opens_only_the_towers_that_it_needs(tiny_towers, tmp_path, monkeypatch):
    monkeypatch.setenv("DBNET_MM_CACHE", str(tmp_path / "cache"))
    indexer, searcher, later = (PhraseInferencer(tiny_towers) for _ in range(3))
    indexer.encode_regions(noise())
    fresh, remembered = searcher.encode_phrases(PHRASES), later.encode_phrases(PHRASES[::-1])
    assert list(map(open_towers, (indexer, searcher, later))) == [{"image"}, {"text"}, set()]
    assert not any("tokenizer" in vars(tower) for tower in later.model.text_encoder.towers)
    assert torch.equal(fresh.weights, remembered.weights.flip(0))
    assert torch.equal(fresh.biases, remembered.biases.flip(0))


def test_other_settings_are_another_model(tiny_towers):
    before = logits_of(tiny_towers)
    offset = open_model(tiny_towers).card.model["text_encoder"]["offset"]
    shifted = logits_of(edited(tiny_towers, "text_encoder", offset=offset + 1))
    torch.testing.assert_close(shifted, before + 1)
    other = open_model(edited(tiny_towers, "region_pathway", place_weight=1))
    assert other.fingerprint() != open_model(tiny_towers).fingerprint()


def test_bfloat16_is_close(tiny_towers):
    exact, rounded = (logits_of(tiny_towers, precision=p).amax(2) for p in ("fp32", "bf16"))
    torch.testing.assert_close(rounded, exact, atol=1, rtol=0)


def test_faulty_compositions_are_refused(tiny_towers, tiny_owlv2):
    towers = json.loads(tiny_towers.read_text())["model"]["text_encoder"]["towers"]
    other = towers[0] | {"encoder": towers[0]["encoder"] | {"pretrained": str(tiny_owlv2)}}
    for part, settings, message in (
        ("text_encoder", {"towers": [other, towers[1]]}, "not fitted to these text towers"),
        ("text_encoder", {"towers": [towers[0] | {"wording": []}]}, "unknown field `wording`"),
        ("text_encoder", {"towers": [towers[0] | {"wordings": [["dog", 1]]}]}, "each with {}"),
        ("text_encoder", {"places": False}, "of one size"),
        ("head", {"residual": False}, "needs weights"),
    ):
        with pytest.raises(InputError, match=message):
            PhraseInferencer(edited(tiny_towers, part, **settings))
