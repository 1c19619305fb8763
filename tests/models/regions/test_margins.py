import pytest
import torch

from dbnet_mm.models.regions.margins import add_margins, class_margins, margins_around


def test_margins_are_measured_where_a_region_fits():
    boxes = torch.tensor([[10.0, 10, 20, 30], [50, 50, 60, 60]])
    examples = torch.tensor([[9.0, 10, 21, 30], [51, 51, 59, 59], [80, 80, 90, 90]])
    assert margins_around(examples, boxes) == pytest.approx([0.05, -0.1])


def test_a_class_with_few_examples_follows_the_others():
    # The common margin is 1 / (7 + 3).
    assert class_margins([[0.2] * 4, [0, 0], [0.2]]) == pytest.approx([1.8 / 14, 1 / 12, 0])


def test_only_likely_regions_get_their_classs_margin():
    boxes, sizes = torch.tensor([0.0, 10, 20, 20]).expand(1, 3, 4), torch.tensor([[50.0, 50]])
    logits = torch.tensor([[[2.0, 0, -5], [1, 3, -5]]])
    moved = add_margins(boxes, logits, torch.tensor([0.1, -0.1]), sizes)
    assert moved[0].tolist() == [[0, 9, 22, 21], [2, 11, 18, 19], [0, 10, 20, 20]]
