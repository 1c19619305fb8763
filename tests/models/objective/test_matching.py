import math

import pytest
import torch

from dbnet_mm.models import FocalPairLoss, RegionTextAssigner, RegionTextSampler, ScoreMatcher
from dbnet_mm.models.structures import PhraseBatch, Regions, Truths
from dbnet_mm.ops.boxes import Boxes

BOX = [0.0, 0, 10, 10]


def regions_of(*widths):
    """Boxes whose IoU with BOX is a tenth of their width."""
    return Regions.of_one(
        torch.tensor([[0.0, 0, w, 10] for w in widths]), torch.ones(len(widths), 1)
    )


def truths_of(boxes, phrases, crowd=False):
    flags = torch.ones(1, len(boxes), dtype=torch.bool)
    return Truths(torch.tensor([boxes]), flags, torch.tensor([phrases]), flags & crowd)


def chosen(regions, probabilities, truths):
    logits = torch.tensor([probabilities]).logit()
    positives = ScoreMatcher().match(regions, logits, truths).positives(truths, logits)
    return positives[0].nonzero().tolist()


def test_the_twin_that_scores_wins_but_not_a_poor_fit():
    # 1 + 0.15 ln 0.01 = 0.31 and 0.8 + 0.15 ln 0.3 = 0.62. The third has under half the best IoU.
    assert chosen(regions_of(10, 8, 4.9), [[0.01, 0.3, 0.99]], truths_of([BOX], [0])) == [[0, 1]]
    assert chosen(regions_of(10, 4.9), [[1e-4, 0.99]], truths_of([BOX], [0])) == [[0, 0]]


def test_matching_is_one_to_one_within_a_phrase_only():
    regions, even, twice = regions_of(10, 7), [[0.5, 0.5]] * 2, [BOX, [0, 0, 9, 10]]
    assert chosen(regions, even, truths_of(twice, [0, 0])) == [[0, 0], [0, 1]]
    assert chosen(regions, even, truths_of(twice, [0, 1])) == [[0, 0], [1, 0]]


def test_a_crowd_and_a_box_that_nothing_overlaps_match_nothing():
    assert chosen(regions_of(10), [[0.5]], truths_of([BOX], [0], crowd=True)) == []
    assert chosen(regions_of(10), [[0.5]], truths_of([[20.0, 20, 30, 30]], [0])) == []


def test_twins_are_negatives_and_share_the_box_loss():
    regions, truths, logits = regions_of(10, 9.5, 1), truths_of([BOX], [0]), torch.zeros(1, 1, 3)
    matcher, own = ScoreMatcher(box_loss_weight=2), torch.ones(1, 1, dtype=torch.bool)
    matches = matcher.match(regions, logits, truths)
    labels = RegionTextAssigner(prune=False).assign(
        Boxes(regions.boxes, regions.valid),
        truths,
        PhraseBatch(["a"], own, ~own),
        matches.positives(truths, logits),
    )
    assert labels.flatten().tolist() == [1, 0, 0]
    assert matcher.box_loss(regions, matches, truths).item() == pytest.approx(0.05, abs=1e-5)


def test_focal_loss_by_hand():
    logits, labels = (
        torch.tensor([[[0.8, 0.5, 0.25, 0.9]]]).logit(),
        torch.tensor([[[1, 1, 0, -1]]]),
    )
    losses = FocalPairLoss(gamma=1, loss_weight=2)(logits, labels, None, None)
    assert losses["loss_pos"].item() == pytest.approx(-0.2 * math.log(0.8) - 0.5 * math.log(0.5))
    assert losses["loss_neg"].item() == pytest.approx(-0.25 * math.log(0.75))


def test_a_rare_class_is_a_negative_in_every_step():
    sampler = RegionTextSampler(num_outside=2, all_if_few=True)
    sampler.set_phrase_pool(lambda rows: ["abc"[row] for row in rows], [10**6, 0, 1])
    batch = sampler.sample_phrases([["a"]])
    assert (batch.texts, batch.outside.tolist()) == (["a", "c"], [[False, True]])
