import math

import pytest
import torch

from dbnet_mm.models import RegionProposalNetwork
from dbnet_mm.models.regions.extras import BoxRefiner
from dbnet_mm.models.regions.rpn import AnchorOutputs, label_anchors
from dbnet_mm.models.structures import Regions
from dbnet_mm.ops.boxes import Boxes

ANCHORS = torch.tensor(
    [
        [0.0, 0, 10, 10],  # IoU 0.8 with the first truth
        [0, 0, 10, 16],  # 0.5 with it
        [40, 0, 60, 20],  # 0.25 with the second, but that one's best
        [80, 80, 90, 90],  # only on the padding of the truths
        [0, 0, 10, 8],  # the first truth itself, but off the image
    ]
)
INSIDE = torch.tensor([[True, True, True, True, False]])
TRUTHS = Boxes(
    torch.tensor([[[0.0, 0, 10, 8], [40, 0, 50, 10], [80, 80, 90, 90]]]),
    torch.tensor([[True, True, False]]),
)


def test_anchor_labels_by_hand():
    positive, negative, nearest = label_anchors(ANCHORS, INSIDE, TRUTHS)
    assert positive.tolist() == [[True, False, True, False, False]]
    assert negative.tolist() == [[False, False, False, True, False]]
    assert nearest[positive].tolist() == [[0, 0, 10, 8], [40, 0, 50, 10]]


def test_rpn_loss_by_hand():
    logits = torch.tensor([[0.0, 50, math.log(3), math.log(3), 50]])
    outputs = AnchorOutputs(ANCHORS, logits, torch.zeros(1, 5, 4), INSIDE)
    losses = RegionProposalNetwork(4, [16]).losses(outputs, TRUTHS)

    positives, negatives = (math.log(2) + math.log(4 / 3)) / 2, math.log(4)
    assert losses["loss_rpn_cls"].item() == pytest.approx((positives + negatives) / 2)
    # The targets are (0, -0.1, 0, log 0.8) and (-0.25, -0.25, log 0.5, log 0.5). Smooth L1 is
    # 4.5 x^2 below 1/9, and |x| - 1/18 above.
    first = 4.5 * 0.1**2 + (-math.log(0.8) - 1 / 18)
    second = 2 * (0.25 - 1 / 18) + 2 * (math.log(2) - 1 / 18)
    assert losses["loss_rpn_box"].item() == pytest.approx((first + second) / 2 / 2)


def test_each_map_of_a_pyramid_has_its_own_anchors():
    rpn = RegionProposalNetwork(4, [8, 16], channels=4, sizes=[10, 20], ratios=[1.0])
    outputs = rpn([torch.zeros(1, 4, 1, 2), torch.zeros(1, 4, 1, 1)], torch.tensor([[8.0, 8]]))
    assert outputs.anchors.tolist() == [[-1, -1, 9, 9], [7, -1, 17, 9], [-2, -2, 18, 18]]
    assert outputs.inside.tolist() == [[True, False, True]]


def test_proposals_are_clipped_suppressed_and_best_first():
    anchors = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 11], [15, 0, 40, 10], [0, 0, 5, 5]])
    inside = torch.tensor([[True, True, True, False]])
    outputs = AnchorOutputs(anchors, torch.tensor([[1.0, 2, 3, 4]]), torch.zeros(1, 4, 4), inside)
    proposals = RegionProposalNetwork(4, [16]).propose(outputs, torch.tensor([[20.0, 20]]))
    assert proposals.xyxy.tolist() == [[[15, 0, 20, 10], [0, 0, 10, 11]]]


def test_the_box_refiner_by_hand():
    refiner = BoxRefiner(1)
    refiner.regression.weight.data = torch.tensor([[1.0], [0], [math.log(2) / 0.2], [0]])
    boxes = torch.tensor([[[0.0, 0, 10, 10], [50, 50, 60, 60]]])
    regions = Regions(boxes, torch.tensor([[[1.0], [0]]]), torch.tensor([[True, True]]))
    # The centre moves by a tenth of the width, and the width doubles.
    assert refiner(regions).flatten().tolist() == pytest.approx([-4, 0, 16, 10, 50, 50, 60, 60])

    # Only the first region is near the truth. Its target is (2, 0, 0, 0).
    truths = Boxes(torch.tensor([[[2.0, 0, 12, 10]]]), torch.tensor([[True]]))
    assert refiner.loss(regions, truths).item() == pytest.approx((1 + math.log(2) / 0.2) / 4)
