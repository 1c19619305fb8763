import math

import pytest
import torch
from helpers import noise

from dbnet_mm.inference import examples
from dbnet_mm.models.structures import Classifiers, Regions

# Mean (1, 1), and variances 8 and 2: with 10 mean eigenvalues added, 58 and 52.
BACKGROUND = torch.tensor([[5.0, 1], [-3, 1], [1, 3], [1, -1]])


def test_an_example_is_a_mean_of_the_regions_that_fit_it():
    boxes = torch.tensor([[0.0, 0, 10, 9], [0, 0, 10, 10], [0, 0, 10, 2], [50, 50, 60, 60]])
    given = torch.tensor([[0.0, 0, 10, 10], [58, 58, 70, 70]])
    fitted, unfitted = examples.features_at(Regions.of_one(boxes, torch.eye(4)), given)
    odds = math.exp(20 * 0.1) / 2**0.3  # the second region's IoU is 0.1 more than the first's
    assert fitted.tolist() == pytest.approx([1 / (1 + odds), odds / (1 + odds), 0, 0], abs=1e-4)
    assert unfitted.tolist() == [0, 0, 0, 1]


def test_a_classifier_by_hand():
    given = torch.tensor([[59.0, 1], [59, 105]])  # their mean is (58, 52) from the background's
    weights, biases = examples.classifier_from_examples(given, BACKGROUND)
    assert weights[0].tolist() == pytest.approx([0.1, 0.1], abs=1e-5)
    assert biases.item() == pytest.approx(-0.2 - 11 * 0.66 / 1.33, abs=1e-5)

    name = Classifiers(torch.tensor([[1.0, 0]]), torch.tensor([5.0]))
    named = examples.classifier_from_examples(given, BACKGROUND, name)
    assert named.weights[0].tolist() == pytest.approx([0.75, 0.05], abs=1e-5)
    assert named.biases.item() == pytest.approx(biases.item() / 2 + 3.5 + 1)


def test_the_example_is_the_box_or_the_phrases_best_region(untrained):
    box = [8.0, 8.0, 30.0, 30.0]
    example = examples.find_example(untrained, noise(), box, "a")
    assert example.box == box
    torch.testing.assert_close(example.feature, untrained.encode_regions(noise(), [box])[1][0, 0])
    [best] = untrained(noise(), "a", top_k=1)[0]["detections"]
    assert examples.find_example(untrained, noise(), phrase="a").box == best["box"]
