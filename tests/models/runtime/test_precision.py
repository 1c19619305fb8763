import re
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, noise

from dbnet_mm import PhraseInferencer
from dbnet_mm.models.runtime import onednn
from dbnet_mm.models.runtime.precision import dot_products


@pytest.mark.parametrize("in_two_passes", [False, True])
def test_bfloat16_inputs_are_scored_beyond_bfloat16(in_two_passes, monkeypatch):
    if in_two_passes and not onednn.has_bfloat16_instructions(torch.device("cpu")):
        pytest.skip("this CPU has no bfloat16 instructions")
    monkeypatch.setattr(onednn, "has_bfloat16_instructions", lambda _: in_two_passes)
    torch.manual_seed(0)
    weights, features = torch.randn(300, 512).bfloat16(), torch.randn(3, 200, 512).bfloat16()
    with torch.no_grad():
        products = dot_products(weights, features)
    # Rounding the result to bfloat16 would be off by up to 0.25.
    exact = weights.double() @ features.double().mT
    torch.testing.assert_close(products.double(), exact, atol=2e-3, rtol=0)


@pytest.mark.parametrize("missing", ["the test for instructions", "oneDNN's operators"])
def test_detection_needs_no_private_part_of_torch(missing, tiny_owlvit, monkeypatch):
    def best_score(precision):
        finder = PhraseInferencer(tiny_owlvit, "cpu", precision)
        return finder(noise(), "a dog", top_k=1)[0]["detections"][0]["score"]

    expected = best_score("fp32")
    if missing == "oneDNN's operators":
        monkeypatch.setattr(onednn, "has_bfloat16_instructions", lambda _: True)
        monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    else:
        monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert best_score("bf16") == pytest.approx(expected, abs=0.05)


def test_private_torch_calls_stand_in_one_place():
    private = re.compile(r"torch(\.\w+)*\._[a-z]")
    users = [file for file in ROOT.glob("dbnet_mm/**/*.py") if private.search(file.read_text())]
    assert {file.parent.name for file in users} == {"runtime"}
