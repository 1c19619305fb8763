import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_detections, noise, run

from dbnet_mm import PhraseInferencer
from dbnet_mm.apis.config import load_config
from dbnet_mm.models.building import build
from dbnet_mm.models.owlvit import DEFAULT_MODEL
from dbnet_mm.storage.model_folder import ModelCard, save_model

runtime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(
    "kind", ["model", "tiny_owlvit", pytest.param("", marks=pytest.mark.pretrained)]
)
def test_the_manuals_example_agrees_with_pytorch(kind, request, two_shapes):
    name = request.getfixturevalue(kind) if kind else DEFAULT_MODEL
    assert run("export", "--model", name, "--out", "exported") == 0
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1]
    example += "import sys; assert 'torch' not in sys.modules"
    finder = PhraseInferencer(name, precision="fp32")
    for size, phrases in (
        ((190, 140), ["a red square"]),
        ((900, 1100), [f"a blue circle {n}" for n in range(50)]),
    ):
        two_shapes.resize(size).save("photo.jpg")
        code = example.replace('["a red square", "a blue circle"]', repr(phrases))
        printed = subprocess.check_output([sys.executable, "-c", code], text=True)
        expected = finder("photo.jpg", phrases, top_k=1)[0]["detections"]
        assert_same_detections(list(map(json.loads, printed.splitlines())), expected, 1e-3, 0.5)


@pytest.mark.parametrize("config", ["dbnet_vgg16_edgebox_vg", "dbnet_r18_plus_flickr"])
def test_other_pathways_export(config):
    small = {
        "preprocessing.short_side": 112,
        "text_encoder.length": 16,
        "head.hidden_channels": [8],
    }
    if "vgg" in config:
        small |= {
            "region_pathway.backbone.channels": [8] * 5,
            "region_pathway.backbone.out_channels": 16,
        }
    else:
        small |= {"region_pathway.rpn.test_proposals": 5}
    settings = load_config(config, {f"model.{k}": v for k, v in small.items()}).model.to_dict()
    torch.manual_seed(0)
    save_model("model", build(settings), ModelCard(settings))
    assert run("export", "--model", "model", "--out", "exported") == 0

    image = noise(203, 301)
    boxes = np.array([[3, 5, 150, 280], [90, 90, 120, 140]], "f4") if "vgg" in config else None
    inputs = {"image": image} | ({} if boxes is None else {"given_boxes": boxes})
    outputs = runtime.InferenceSession("exported/regions.onnx").run(None, inputs)
    expected = PhraseInferencer("model", precision="fp32").encode_regions(image, boxes)
    for ours, theirs in zip(outputs, expected, strict=False):
        np.testing.assert_allclose(ours, theirs[0], atol=2e-3, rtol=1e-3)
