import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import MMDET_PATHWAYS, noise, run, tiny_model_config, write

from dbnet_mm import PhraseInferencer
from dbnet_mm.models.building import build
from dbnet_mm.storage.model_folder import ModelCard, open_model, save_model
from dbnet_mm.utils.errors import InputError

onnx = pytest.importorskip("onnx")
runtime = pytest.importorskip("onnxruntime")

PATHWAYS = MMDET_PATHWAYS | {
    "given_boxes": {"rpn": None},
    "refined": {
        "backbone": {"type": "ResNetBackbone", "depth": 18, "pool_size": 2},
        "roi_extractor": {"type": "RoIAlignExtractor"},
        "context": True,
        "refine": True,
    },
}


def save(name):
    config = tiny_model_config(**PATHWAYS[name])
    torch.manual_seed(0)
    model = build(config)
    model.init_weights()
    if model.region_pathway.rpn:  # so that anchors do not tie
        torch.nn.init.normal_(model.region_pathway.rpn.objectness.weight)
    save_model("model", model, ModelCard(config))


@pytest.mark.parametrize("name", ["given_boxes", "refined", "swin_fpn"])
def test_pathways_export(name):
    save(name)
    assert run("export", "--model", "model", "--out", "exported") == 0

    session = runtime.InferenceSession("exported/regions.onnx")
    finder = PhraseInferencer("model", precision="fp32", tiles=1)
    for image in (noise(203, 301), noise(290, 100)):
        inputs = {"image": image}
        if name == "given_boxes":
            inputs["given_boxes"] = np.array([[3, 5, 150, 95], [90, 60, 120, 90]], "f4")
        expected = finder.encode_regions(*inputs.values())
        for ours, theirs in zip(session.run(None, inputs), expected, strict=False):
            np.testing.assert_allclose(ours, theirs[0], atol=2e-3, rtol=1e-3)


def test_a_graph_that_fixes_the_image_size_is_not_written(monkeypatch, capsys):
    from dbnet_mm.storage.export import _RegionEncoder

    def as_if_of_the_examples_size(self, image, stand_in, boxes):
        return forward(self, image, stand_in, boxes * image.shape[1] / 500)

    forward = _RegionEncoder.forward
    monkeypatch.setattr(_RegionEncoder, "forward", as_if_of_the_examples_size)
    save("given_boxes")
    assert run("export", "--model", "model", "--out", "exported") == 1
    assert "on a 283x431 image, only 0% of the regions" in capsys.readouterr().err
    assert os.listdir() == ["model"]


def test_towers_export_in_8_bits(grid_towers):
    from dbnet_mm.storage.export import export

    card = json.loads(grid_towers.read_text())
    card["model"]["text_encoder"]["bridge"] = None  # a tiny random one magnifies any rounding
    towers = write(Path("towers.json"), card)
    export(open_model(towers), Path("exported"), int8=True)
    finder = PhraseInferencer(towers, precision="fp32")
    phrases = ["a dog", "the red ball on the left", "x"]
    tokens = finder.model.text_encoder.tokenize(phrases).numpy()
    weights, biases = runtime.InferenceSession("exported/phrases.onnx").run(
        None, {"tokens": tokens}
    )
    features = runtime.InferenceSession("exported/regions.onnx").run(None, {"image": noise()})[1]
    expected = finder.score(finder.encode_regions(noise()), finder.encode_phrases(phrases))[0]
    np.testing.assert_allclose((weights @ features.T).max(1) + biases, expected.amax(1), atol=1)
    for name in ("regions", "phrases"):
        operators = [node.op_type for node in onnx.load(f"exported/{name}.onnx").graph.node]
        assert operators.count("MatMulInteger") >= 2 * 2 * 4  # towers, blocks, linear layers

    save("given_boxes")
    with pytest.raises(InputError, match="model has none"):
        export(open_model("model"), Path("other"), int8=True)
