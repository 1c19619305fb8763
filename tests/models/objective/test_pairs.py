"""The sampler, the assigner and the loss."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from helpers import plain_iou, random_boxes

from dbnet_mm.models import (
    DynamicClassifierHead,
    RegionTextAssigner,
    RegionTextSampler,
    WeightedPairLoss,
)
from dbnet_mm.models.structures import (
    IGNORED,
    NEGATIVE,
    POSITIVE,
    Classifiers,
    PhraseBatch,
    Regions,
    Truths,
)
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.text import meteor


def label_one_region(overlaps, outside=(), crowds=(), **settings):
    """Labels by phrase, for a region that has the given IoU with each (phrase, IoU)."""
    own = list(dict.fromkeys(phrase for phrase, _ in overlaps))
    is_own = torch.arange(len(own) + len(outside))[None] < len(own)
    phrases = PhraseBatch([*own, *outside], is_own, ~is_own)
    boxes = torch.tensor([[[0, 0, 100 * v, 100] if v else [200, 0, 300, 100] for _, v in overlaps]])
    truths = Truths(
        boxes.float(),
        torch.ones(1, len(overlaps), dtype=torch.bool),
        torch.tensor([[own.index(phrase) for phrase, _ in overlaps]]),
        torch.tensor([[phrase in crowds for phrase, _ in overlaps]]),
    )
    region = Boxes(torch.tensor([[[0.0, 0, 100, 100]]]), torch.tensor([[True]]))
    labels = RegionTextAssigner(**settings).assign(region, truths, phrases)
    return dict(zip(phrases.texts, labels[0, :, 0].tolist(), strict=True))


def test_the_papers_figure_2():
    overlaps = [
        ("waterfall into a fountain", 0),
        ("yellow flowers in the plant", 0),
        ("male duck", 0.32),
        ("torso of a duck", 0.07),
        ("duck is getting in the water", 0.09),
        ("duck is standing", 0.88),
        ("torso of duck", 0.48),
        ("brown duck with orange beak", 0.86),
    ]
    labels = label_one_region(overlaps, neg_iou_thr=0.3, pos_iou_thr=0.7)
    assert list(labels.values()) == [
        *(NEGATIVE, NEGATIVE, IGNORED, IGNORED),
        *(NEGATIVE, POSITIVE, IGNORED, POSITIVE),
    ]


def test_switches():
    case = [("a red car on the road", 1.0), ("a wheel", 0.5)], ["a red car on a road", "a tree"]
    assert list(label_one_region(*case).values()) == [POSITIVE, IGNORED, IGNORED, NEGATIVE]
    for settings in ({"positives_anchor": False}, {"similarity_thr": None}):
        labels = label_one_region(*case, **settings)
        assert list(labels.values()) == [POSITIVE, IGNORED, NEGATIVE, NEGATIVE]
    assert list(label_one_region(*case, prune=False).values()) == [POSITIVE, *[NEGATIVE] * 3]


def test_a_blue_car_is_a_negative_for_a_red_car():
    assert label_one_region([("a red car .", 1.0)], ["a blue car ."])["a blue car ."] == NEGATIVE


def test_a_crowd_is_never_positive():
    labels = label_one_region([("person", 1.0), ("dog", 0)], crowds=["person"])
    assert labels == {"person": IGNORED, "dog": NEGATIVE}


def literal_image_loss(regions, truths, own, outside, logit):
    """One image's loss, pair by pair, as the formulas read."""
    terms = {"pos": [], "neg": [], "rest": []}
    for r, region in enumerate(regions):
        v = {t: max(plain_iou(region, b) for b, p in truths if p == t) for t in own}
        anchors = [t for t in own if v[t] > 0.1]
        for t in [*own, *outside]:
            probability = 1 / (1 + math.exp(-logit(t, r)))
            if v.get(t, 0) >= 0.9:
                terms["pos"].append(-math.log(probability))
            elif not any(max(meteor(t, a), meteor(a, t)) > 0.3 for a in anchors):
                terms["neg" if t in own else "rest"].append(-math.log(1 - probability))
    mean = {name: np.mean(values) if values else 0 for name, values in terms.items()}
    share = len(own) / (len(own) + len(outside))
    return mean["pos"] + share * mean["neg"] + (1 - share) * mean["rest"]


@pytest.mark.parametrize("seed", range(5))
def test_loss_equals_a_literal_reading(seed):
    rng, words = np.random.default_rng(seed), "a the red dog dogs on grass man".split()
    torch.manual_seed(seed)
    pool = sorted({" ".join(rng.choice(words, rng.integers(1, 5))) for _ in range(25)})
    counts = [5, 2, 0]  # of annotated boxes
    annotated = [random.Random(seed + i).choices(pool, k=n) for i, n in enumerate(counts)]
    sampler = RegionTextSampler(num_outside=8)
    sampler.set_phrase_pool(lambda rows: [pool[i] for i in rows], np.ones(len(pool), int))
    phrases = sampler.sample_phrases(annotated)

    boxes = torch.from_numpy(random_boxes(rng, 3, 12, side=60))
    index = [[phrases.texts.index(p) for p in row] + [0] * (5 - len(row)) for row in annotated]
    valid = torch.arange(5) < torch.tensor(counts)[:, None]
    truths = Truths(boxes[:, :5], valid, torch.tensor(index), valid & False)
    regions = Regions(
        boxes, torch.randn(3, 12, 6), torch.arange(12) < torch.tensor([[12], [9], [7]])
    )
    classifiers = Classifiers(torch.randn(len(phrases.texts), 6), torch.randn(len(phrases.texts)))
    labels = RegionTextAssigner().assign(Boxes(boxes, regions.valid), truths, phrases)
    head = DynamicClassifierHead(4, 6, (), dropout=0, regularizer=0.01)
    ours = sum(head.losses(classifiers, regions, labels, phrases).values())

    expected = 0.01 * np.mean([w @ w + b * b for w, b in zip(*classifiers, strict=True)])
    for i in range(3):

        def logit(text, region, i=i):
            t = phrases.texts.index(text)
            return (
                classifiers.weights[t] @ regions.features[i, region] + classifiers.biases[t]
            ).item()

        outside = [t for t, drawn in zip(phrases.texts, phrases.outside[i], strict=True) if drawn]
        pairs = list(zip(boxes[i].tolist(), annotated[i], strict=False))
        usable = boxes[i][regions.valid[i]].tolist()
        expected += literal_image_loss(usable, pairs, set(annotated[i]), outside, logit) / 3
    assert ours.item() == pytest.approx(expected, rel=1e-5)


def test_loss_by_hand():
    logits = torch.tensor([[[0.0, math.log(3), 50.0], [0.0, 0.0, 0.0]]])
    labels = torch.tensor([[[POSITIVE, NEGATIVE, IGNORED], [NEGATIVE] * 3]])
    own = torch.tensor([[True, False]])
    losses = {k: v.item() for k, v in WeightedPairLoss()(logits, labels, own, ~own).items()}
    expected = {"loss_pos": math.log(2), "loss_neg": math.log(4) / 2, "loss_rest": math.log(2) / 2}
    assert losses == pytest.approx(expected)


def test_regions_are_the_top_some_others_and_the_annotated():
    torch.manual_seed(0)
    proposals = torch.arange(20) < torch.tensor([[20], [4]])
    truths = torch.tensor([[True, True], [True, False]])
    seen = set()
    for _ in range(60):
        index, valid = RegionTextSampler(3, 2).sample_regions(proposals, truths)
        first, second = (row[mask].tolist() for row, mask in zip(index, valid, strict=True))
        assert first[:3] == [0, 1, 2] and first[5:] == [20, 21] and len(set(first)) == 7
        assert second == [0, 1, 2, 3, 20]
        seen.update(first[3:5])
    assert seen == set(range(3, 20))


def test_outside_phrases_follow_frequency():
    torch.manual_seed(0)
    pool, drawn = ["own", "never", "rare", "common"], Counter()
    sampler = RegionTextSampler(num_outside=1)
    sampler.set_phrase_pool(lambda rows: [pool[i] for i in rows], np.array([5, 0, 1, 4]))
    for _ in range(3000):
        batch = sampler.sample_phrases([["own"]])
        drawn.update(t for t, outside in zip(batch.texts, batch.outside[0], strict=True) if outside)
    assert {t: n / 3000 for t, n in drawn.items()} == pytest.approx(
        {"rare": 0.1, "common": 0.4}, abs=0.03
    )
