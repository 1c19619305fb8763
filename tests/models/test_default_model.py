"""The default model with its real weights."""

import socket

import matplotlib
import pytest
from helpers import noise, plain_iou, reference_file
from PIL import Image

from dbnet_mm import PhraseInferencer
from dbnet_mm.utils.errors import InputError

pytestmark = pytest.mark.pretrained
PORTRAIT = f"{matplotlib.get_data_path()}/sample_data/grace_hopper.jpg"


@pytest.fixture(scope="module")
def finder():
    return PhraseInferencer()


def test_once_fetched_it_needs_no_network_and_finds_nothing_on_a_blank_page(finder, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    blank = Image.new("RGB", (640, 480), "white")
    assert PhraseInferencer()(blank, "excavator")[0]["detections"] == []


def test_any_wording_and_language_finds_the_cat(finder):
    photo = reference_file("data/coco/images/000000080949.jpg")
    sentence = (
        "a large furry cat that is lying comfortably on the desk right next to an open laptop "
        "computer, and seems to be resting there for a while"
    )
    phrases = ["cat", "The cat.", "Katze", "猫", "кошка", sentence]
    found = finder(photo, [*phrases, "excavator", "Hund"])[0]["detections"]
    best = {d["phrase"]: d for d in reversed(found)}
    assert set(best) == set(phrases)
    assert all(plain_iou(d["box"], [26, 130, 625, 365]) > 0.5 for d in best.values())
    assert best["cat"]["score"] == pytest.approx(best["The cat."]["score"], abs=0.01)


def test_a_phrase_past_the_limit_is_refused(finder):
    with pytest.raises(InputError, match="70 tokens and the model reads 63"):
        finder(noise(), "dog " * 70)


def test_the_former_default_keeps_its_scores_and_its_indexes():
    former = PhraseInferencer("owlvit-siglip2", precision="fp32")
    assert former.stored.fingerprint().startswith("5ff2062a7bb60479")
    found = former(PORTRAIT, ["person", "a hat"], top_k=1)[0]["detections"]
    assert [d["score"] for d in found] == pytest.approx([0.9579, 0.867], abs=1e-3)
