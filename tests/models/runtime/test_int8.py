import os
import shutil
import threading

import pytest
import torch
from helpers import ROOT, noise

from dbnet_mm import PhraseInferencer
from dbnet_mm.models.runtime import int8, onednn, rounded_weights
from dbnet_mm.storage.model_folder import open_model

pytestmark = pytest.mark.skipif(
    not int8.has_kernels(torch.device("cpu")), reason="this CPU has no 8-bit kernels"
)


@pytest.fixture(autouse=True)
def only_8_bits(monkeypatch, tmp_path):
    monkeypatch.setattr(onednn, "has_amx", lambda: False)
    monkeypatch.setattr("dbnet_mm.models.runtime.precision.gains_from_bfloat16", lambda _: False)
    monkeypatch.setenv("DBNET_MM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("DBNET_MM_PHRASE_CACHE_MB", "0")


def layer_of(weight, bias=None):
    return int8.OneDnnLinear(int8.round_weight(weight), bias)


def features_of(name, precision="auto"):
    threads = set(threading.enumerate())
    features = PhraseInferencer(name, "cpu", precision).encode_regions(noise()).features
    for writer in set(threading.enumerate()) - threads:
        writer.join()
    return features


def test_values_that_8_bits_hold_give_the_exact_product():
    layer = layer_of(torch.tensor([[127.0, -127, 3, 0], [0, 0, 0, 0]]), torch.tensor([0.5, 2]))
    x = torch.tensor([[-54.0, 200, 7, 0], [0, 0, 0, 0], [0, 127, 0.5, 0]])
    expected = [[-6858 - 25400 + 21 + 0.5, 2], [0.5, 2], [-16129 + 1.5 + 0.5, 2]]
    torch.testing.assert_close(layer(x), torch.tensor(expected))


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_neighbours_do_not_overflow(sign):
    y = layer_of(sign * torch.ones(16, 256))(torch.ones(9, 256))
    torch.testing.assert_close(y, torch.full((9, 16), sign * 256.0), rtol=0.01, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_each_row_is_close_whatever_the_others_are(seed):
    torch.manual_seed(seed)
    inputs, outputs = torch.randint(30, 600, (2,)).tolist()
    weight = torch.randn(outputs, inputs)
    x = torch.randn(3, 11, inputs) * 10.0 ** torch.randint(-4, 4, (3, 11, 1))
    layer, exact = layer_of(weight), x @ weight.T
    assert ((layer(x) - exact).norm(dim=2) < 0.025 * exact.norm(dim=2)).all()
    assert torch.equal(layer(x)[1, 4], layer(x[1, 4:5])[0])


def test_towers_run_in_8_bits_by_default_and_depend_on_no_batch(tiny_towers):
    fast, exact = (PhraseInferencer(tiny_towers, "cpu", p) for p in ("auto", "fp32"))
    photos, phrases = [noise(90, 70), noise(50, 80)], ["a dog", "b", "a much longer phrase", "cat"]
    logits, expected = (
        f.score(f.encode_regions(photos), f.encode_phrases(phrases)).amax(2) for f in (fast, exact)
    )
    assert 0 < (logits - expected).abs().max() < 1  # as for bfloat16: random towers are touchy
    other = PhraseInferencer(tiny_towers, "cpu")
    alone = other.score(other.encode_regions(photos[1]), other.encode_phrases("cat")).amax(2)
    torch.testing.assert_close(alone[0, 0], logits[1, 3], atol=0.01, rtol=0)


def test_a_head_that_learned_from_floats_gets_floats(tiny_owlvit):
    def is_rounded(model):
        return any(isinstance(layer, int8.Int8Linear) for layer in model.modules())

    for name, expected in ((tiny_owlvit, True), (ROOT / "tests/storage/released/owlvit", False)):
        finder = PhraseInferencer(name, "cpu")
        finder(noise(), "a cross")  # opens the towers
        assert is_rounded(finder.model) == expected
        assert is_rounded(open_model(name).build(precision="auto").for_inference()) == expected


def test_rounding_is_kept_and_mended(tiny_owlvit, tmp_path, monkeypatch):
    model = shutil.copytree(tiny_owlvit, tmp_path / "model")
    first = features_of(model)
    (file,) = (tmp_path / "cache/int8").iterdir()
    whole = file.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(rounded_weights, "round_weight", lambda _: pytest.fail("rounded again"))
        assert torch.equal(features_of(model), first)

    file.write_bytes(whole[: len(whole) // 2])
    assert torch.equal(features_of(model), first)
    assert file.read_bytes() == whole

    os.utime(model / "model.safetensors", (0, 0))  # other weights, for all that it knows
    features_of(model)
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() != whole
