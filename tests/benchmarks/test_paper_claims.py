"""The arithmetic of benchmarks/paper_claims.py."""

import importlib

import numpy as np
import pytest
from helpers import ROOT, random_boxes, tiny_model_config

from dbnet_mm.data.tables.queries import ImageQueries
from dbnet_mm.evaluation.matching import Detections, match_image
from dbnet_mm.evaluation.scoring import Scores
from dbnet_mm.evaluation.tables import headline
from dbnet_mm.models.building import build


@pytest.fixture
def benchmark_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


def random_image(rng, order, decimals):
    """Two annotated phrases and two absent ones, with three boxes each."""
    phrases, truths = rng.permutation(12)[:4], random_boxes(rng, 3)
    levels = np.array([0b111, 0b111, 0b110, 0b100], np.uint8)
    queries = ImageQueries(
        order, order, phrases, levels, truths, phrases[[0, 0, 1]], np.zeros(3, bool)
    )
    boxes = truths[rng.integers(0, 3, 12)] + rng.integers(0, 6, (12, 1))
    scores = -np.sort(-rng.random((4, 3)).round(decimals)).ravel().astype("f4")
    return match_image(queries, Detections(np.arange(0, 13, 3), boxes, scores))


def metrics_figures(images):
    scores = Scores()
    for level in range(3):
        scores.add_level([image._replace(order=n) for n, image in enumerate(images)], level)
    return headline(scores)


@pytest.mark.parametrize(("decimals", "draws"), [(6, 5), (1, 0)], ids=["resamples", "ties"])
def test_a_resample_is_the_metric_on_repeated_photos(decimals, draws, benchmark_module):
    resampling, rng = benchmark_module("resampling"), np.random.default_rng(0)
    images = [random_image(rng, order, decimals) for order in range(15)]
    weights = resampling.resamples(len(images), draws)
    figures = resampling.resampled_figures(images, weights)
    assert (weights[0] == 1).all() and (weights.sum(1) == 15).all()
    assert figures["level2_gAP@0.5"][0] > 0
    for index, row in enumerate(weights):
        repeated = [image for image, count in zip(images, row, strict=True) for _ in range(count)]
        ours = {name: values[index] for name, values in figures.items()}
        assert ours == pytest.approx(metrics_figures(repeated))


@pytest.mark.parametrize(
    ("margin", "expected"), [(1.0, "holds"), (0.9, "not shown"), (-1.0, "does not hold")]
)
def test_a_verdict_needs_a_margin_beyond_the_interval(margin, expected, benchmark_module):
    margins = np.array([margin, *np.linspace(4, 6, 1001)])  # 95% lie within 0.95 of their middle
    assert benchmark_module("paper_claims").verdict(margins) == expected


def test_the_papers_own_figures_bear_out_every_claim(benchmark_module):
    script = benchmark_module("paper_claims")
    margins = [claim.margin(script.PAPER) for claim in script.claims()]
    assert np.nanmin(margins) == pytest.approx(7.9 - 7.4)  # outside phrases, in Table 4


def test_summed_scores_multiply_by_each_phrases_scored_words(benchmark_module):
    parts = {
        "text_encoder": {"type": "WordVocabulary", "min_count": 1},
        "head": {"type": "DenseCapHead", "channels": 2},
    }
    model = build(tiny_model_config() | parts).eval()
    model.text_encoder.choose_words([("a dog", 1)])
    image = random_image(np.random.default_rng(0), 0, 6)
    image = image._replace(lengths=np.array([2, 1]), scores=np.exp([-1, -2, -1]).astype("f4"))
    summed = benchmark_module("paper_runs").summed_scores(image, ["dog", "a big dog"], model)
    assert summed.scores.tolist() == pytest.approx([-2, -4, -4])  # the end counts as a word
