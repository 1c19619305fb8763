"""DenseCap and SCRC, against values worked out by hand and against torch's own LSTM."""

import math

import pytest
import torch
from helpers import noise, tiny_model_config
from torch import nn

from dbnet_mm.models import DenseCapHead, SCRCHead, WordVocabulary
from dbnet_mm.models.baselines import head as caption_head
from dbnet_mm.models.baselines.head import Words
from dbnet_mm.models.baselines.words import BOUNDARY, UNKNOWN
from dbnet_mm.models.building import build
from dbnet_mm.models.structures import IGNORED, NEGATIVE, POSITIVE, Regions
from dbnet_mm.utils.errors import InputError

HEADS = [DenseCapHead, SCRCHead]
CHANNELS = 3 + 8 + 3  # a region's feature, its place and the image's feature


def random_regions(images, count):
    features = torch.randn(images, count, CHANNELS)
    features[..., -3:] = features[:, :1, -3:]
    return Regions(torch.zeros(images, count, 4), features, torch.ones(images, count, dtype=bool))


def words(*phrases, places=5):
    return Words(torch.tensor([[*ids, *[BOUNDARY] * (places - len(ids))] for ids in phrases]))


def with_fixed_odds(kind, **settings):
    """Whatever it has seen, it says the ids 0 to 3 with the probabilities 1/2, 1/8, 1/4 and 1/8."""
    head = kind(4, CHANNELS, channels=4, **settings).eval().requires_grad_(False)
    for parameter in head.parameters():
        parameter.zero_()
    output = head.output if kind is DenseCapHead else head.local_output
    output.bias.copy_(torch.tensor([1 / 2, 1 / 8, 1 / 4, 1 / 8]).log())
    return head


@pytest.mark.parametrize(
    ("kind", "per_word", "expected"),
    [
        (DenseCapHead, True, [(1 / 8) ** (1 / 2), (1 / 64) ** (1 / 3)]),
        (DenseCapHead, False, [(1 / 8) ** (1 / 5), (1 / 64) ** (1 / 5)]),
        (SCRCHead, True, [1 / 4, (1 / 32) ** (1 / 2)]),  # the end is not scored
        (SCRCHead, False, [(1 / 4) ** (1 / 5), (1 / 32) ** (1 / 5)]),
    ],
)
def test_scores_by_hand(kind, per_word, expected):
    logits = with_fixed_odds(kind, per_word=per_word).score(
        words([2], [2, 3]), random_regions(1, 1)
    )
    assert logits.sigmoid().flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("kind", HEADS)
def test_the_loss_by_hand(kind):
    labels = torch.full((2, 3, 2), NEGATIVE)
    labels[0, 1] = labels[1, 2, 0] = POSITIVE  # two regions of one phrase count once
    labels[1, 0] = IGNORED
    phrases = words([1, 1, 1], [2], [2, 3])
    loss = with_fixed_odds(kind).losses(phrases, random_regions(2, 2), labels, None)
    assert loss["loss_words"].item() == pytest.approx((math.log(8) + math.log(64)) / 5)


@pytest.mark.parametrize("kind", HEADS)
def test_only_positive_regions_are_learned_from(kind):
    torch.manual_seed(0)
    head, regions = kind(4, CHANNELS, channels=8, dropout=0), random_regions(2, 3)
    regions.features.requires_grad_()
    labels = torch.full((2, 1, 3), NEGATIVE)
    labels[1, 0, 2] = POSITIVE
    head.losses(words([2]), regions, labels, None)["loss_words"].backward()
    assert regions.features.grad.any(2).tolist() == [[False] * 3, [False, False, True]]


@pytest.mark.parametrize("kind", HEADS)
def test_a_batch_without_annotations_has_no_loss_but_uses_every_weight(kind):
    head = kind(4, CHANNELS, channels=4)
    labels = torch.full((1, 1, 2), IGNORED)
    loss = head.losses(words([2]), random_regions(1, 2), labels, None)["loss_words"]
    loss.backward()
    assert loss == 0 and all(parameter.grad is not None for parameter in head.parameters())


def torch_lstm(ours, inputs, static_layer=None, static=None):
    """Runs ``nn.LSTM`` with our weights. A static input is joined to every step's."""
    weight = ours.input.weight
    if static_layer is not None:
        weight = torch.cat([weight, static_layer.weight], 1)
        inputs = torch.cat([inputs, static.expand(len(inputs), -1)], 1)
    lstm = nn.LSTM(weight.shape[1], ours.recurrent.in_features)
    weights = weight, ours.recurrent.weight, ours.input.bias, torch.zeros_like(ours.input.bias)
    lstm.load_state_dict(dict(zip(lstm.state_dict(), weights, strict=True)))
    return lstm(inputs)[0]


def plain_score(head, ids, feature):
    embedded = head.embedding(torch.tensor([BOUNDARY, *ids]))
    if isinstance(head, DenseCapHead):
        inputs = torch.cat([head.region(feature).relu()[None], embedded])
        logits, targets = head.output(torch_lstm(head.lstm, inputs)[1:]), [*ids, BOUNDARY]
    else:
        language = torch_lstm(head.language_lstm, embedded)
        local = torch_lstm(head.local_lstm, language, head.region, feature[:11])
        whole = torch_lstm(head.global_lstm, language, head.image, feature[11:])
        logits, targets = head.local_output(local) + head.global_output(whole), ids
    return logits.log_softmax(1)[range(len(targets)), targets].mean().exp().item()


@pytest.mark.parametrize("kind", HEADS)
@pytest.mark.parametrize("in_pieces", [False, True])
@torch.no_grad()
def test_shared_prefixes_and_pieces_give_each_pairs_own_score(kind, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr(caption_head, "_PHRASES_AT_A_TIME", 5)
        monkeypatch.setattr(caption_head, "_CPU_ELEMENTS", 200)
    torch.manual_seed(1)
    head, regions = kind(4, CHANNELS, channels=5).eval(), random_regions(2, 3)
    for parameter in head.parameters():
        parameter.normal_(std=0.6)
    phrases = [torch.randint(1, 4, (n % 4 + 1,)).tolist() for n in range(12)]
    expected = [
        [[plain_score(head, ids, feature) for feature in image] for ids in phrases]
        for image in regions.features
    ]
    scores = head.score(words(*phrases), regions).sigmoid()
    torch.testing.assert_close(scores, torch.tensor(expected))


def test_the_vocabulary_keeps_frequent_words_in_its_weights():
    trained = WordVocabulary(size=3, min_count=3, max_words=3)
    trained.choose_words([("a dog", 4), ("a cat", 2), ("Cat!", 1), ("a yak", 2)])
    loaded = WordVocabulary(size=3, max_words=3)
    loaded.load_state_dict(trained.state_dict())
    (a, dog, cat, end), second = loaded(loaded.tokenize(["A dog, cat dog", "yak a"])).tolist()
    assert sorted([a, dog, cat]) == [2, 3, 4] and end == BOUNDARY
    assert second == [UNKNOWN, a, BOUNDARY, BOUNDARY]
    assert loaded.unreadable(["a dog", "a yak", "a a a a"]) == {
        "a yak": "the model's vocabulary lacks 'yak'",
        "a a a a": "it has 4 words and the model reads 3",
    }


def test_an_empty_vocabulary_is_refused():
    vocabulary = WordVocabulary()
    with pytest.raises(InputError, match="VocabularyHook"):
        vocabulary(vocabulary.tokenize(["a dog"]))
    with pytest.raises(InputError, match="min_count"):
        vocabulary.choose_words([("a dog", 14)])


@torch.no_grad()
def test_scene_features_are_the_region_its_place_and_the_image():
    plain = build(tiny_model_config()).eval()
    scene = build(tiny_model_config(type="SceneRegionPathway")).eval()
    scene.region_pathway.load_state_dict(plain.region_pathway.state_dict())
    image = torch.from_numpy(noise(64, 48)).permute(2, 0, 1)
    boxes = torch.tensor([[16.0, 0, 64, 24], [0, 0, 64, 48]])
    region, whole = plain.encode_regions([image], [boxes]).features[0]
    place = torch.tensor([-0.5, -1, 1, 0, 0.25, -0.5, 1.5, 1])
    features = scene.encode_regions([image], [boxes[:1]]).features[0, 0]
    torch.testing.assert_close(features, torch.cat([region, place, whole]))
