"""``--compile`` on the CPU, with a back end that runs each traced graph as it is."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import MMDET_PATHWAYS, noise, run, tiny_model_config
from short_runs import NO_VALIDATION, assert_same_weights, measure, train

from dbnet_mm import PhraseInferencer
from dbnet_mm.models.building import build
from dbnet_mm.models.runtime import compiled


class CountingBackend:
    def __init__(self):
        self.compilations = self.runs = 0

    def __call__(self, graph, _examples):
        self.compilations += 1

        def run_graph(*inputs):
            self.runs += 1
            return graph(*inputs)

        return run_graph


@pytest.fixture
def backend(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(compiled, "BACKEND", CountingBackend())
    with torch._dynamo.error_on_graph_break(True):
        yield compiled.BACKEND
    torch.compiler.reset()


def batches_of_50_sizes():
    """One to four photos each. They share a size, so that each batch is one call of a tower."""
    rng = np.random.default_rng(0)
    sizes = [(int(rng.integers(40, 200)), 41 + 3 * n) for n in range(50)]
    return [
        [torch.from_numpy(noise(*size, seed=k)).permute(2, 0, 1) for k in range(1 + n % 4)]
        for n, size in enumerate(sizes)
    ]


def conv_detector(**pathway):
    config = tiny_model_config(**pathway)
    config["region_pathway"]["rpn"]["candidates"] = 50
    config["preprocessing"] |= {"short_side": 64, "long_side": 256}
    return build(config).for_inference()


@pytest.mark.parametrize("kind", ["vgg", "resnet_fpn", "towers"])
@torch.no_grad()
def test_50_photo_sizes_take_a_few_unbroken_graphs_a_tower(kind, backend, tiny_towers):
    if kind == "towers":
        model, towers = PhraseInferencer(tiny_towers, precision="fp32").model, 2
    else:
        model, towers = conv_detector(**MMDET_PATHWAYS.get(kind, {})), 1
    batches = batches_of_50_sizes()
    expected = list(map(model.encode_regions, batches))
    model.compile_towers()
    torch.testing.assert_close(list(map(model.encode_regions, batches)), expected)
    # One for single photos, one for batches, and perhaps one where torch changes its convolution.
    assert backend.compilations <= 3 * towers and backend.runs == 50 * towers


@torch.no_grad()
def test_a_swin_is_compiled_only_for_its_frequent_buckets(backend, monkeypatch):
    monkeypatch.setattr(compiled, "CALLS_UNTIL_FREQUENT", 2)
    monkeypatch.setattr(compiled, "MOST_FREQUENT_BUCKETS", 1)
    model, batches = conv_detector(**MMDET_PATHWAYS["swin_fpn"]), batches_of_50_sizes()[:2] * 4
    expected = list(map(model.encode_regions, batches))
    model.compile_towers()
    torch.testing.assert_close(list(map(model.encode_regions, batches)), expected)
    assert (backend.compilations, backend.runs) == (1, 2)


@torch.no_grad()
def test_a_copy_of_a_compiled_model_runs_its_own_weights(backend):
    model, images = conv_detector(), batches_of_50_sizes()[0]
    model.compile_towers()
    expected, other = model.encode_regions(images), copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.zero_()
    torch.testing.assert_close(other.encode_regions(images), expected)


def test_the_commands_take_the_flag_and_give_the_same_results(backend, scenes, capsys):
    def ran_compiled():
        runs, backend.runs = backend.runs, 0
        return runs > 0

    assert train(scenes, folder="plain", **NO_VALIDATION) == 0 and not ran_compiled()
    assert train(scenes, "--compile", **NO_VALIDATION) == 0 and ran_compiled()
    assert_same_weights("plain", "run", tolerance=1e-6)
    assert measure("run", scenes, "--compile") == measure("run", scenes) and ran_compiled()
    flags = scenes / "images/1.png", "--model", "run", "--text", "a cross", "--top-k", 2, "--json"
    assert run("detect", *flags, "plain.jsonl") == 0 and not ran_compiled()
    assert run("detect", *flags, "tuned.jsonl", "--compile") == 0 and ran_compiled()
    assert Path("tuned.jsonl").read_text() == Path("plain.jsonl").read_text()
    assert run("index", scenes, "--index", "index", "--model", "run", "--compile") == 0
    assert ran_compiled()


def test_the_default_precision_works_too(backend, tiny_towers):
    """On a CPU its towers may be in 8 bits, and then stay as they are."""
    finder = PhraseInferencer(tiny_towers)
    expected = finder.encode_regions(noise())
    torch.testing.assert_close(finder.compile().encode_regions(noise()), expected)


def test_a_missing_compiler_gets_one_message(monkeypatch, tiny_owlvit, two_shapes, capsys):
    def broken(_graph, _examples):
        raise OSError("No working C++ compiler found")

    monkeypatch.setattr(compiled, "BACKEND", broken)
    two_shapes.save("photo.png")
    assert (
        run("detect", "photo.png", "--model", tiny_owlvit, "--text", "a", "--fp32", "--compile")
        == 1
    )
    assert "(No working C++ compiler found). Run without --compile." in capsys.readouterr().err
