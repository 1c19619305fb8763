import json
import re
import subprocess
import sys

import pytest
from helpers import ROOT, assert_same_detections, run

from dbnet_mm import PhraseInferencer
from dbnet_mm.storage.published import DEFAULT_MODEL

pytest.importorskip("onnxruntime")


@pytest.mark.parametrize(
    "kind",
    [
        "model",
        "tiny_owlvit",
        "tiny_owlv2",
        "tiny_towers",
        pytest.param("", marks=pytest.mark.pretrained),
    ],
)
def test_the_manuals_example_agrees_with_pytorch(kind, request, two_shapes):
    name = request.getfixturevalue(kind) if kind else DEFAULT_MODEL
    assert run("export", "--model", name, "--out", "exported") == 0
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)[1]
    example += "import sys; assert 'torch' not in sys.modules"
    finder = PhraseInferencer(name, precision="fp32")
    for size, phrases in (
        ((190, 140), ["The red square, on the left."]),
        ((900, 1100), [f"a blue circle {n}" for n in range(50)]),
    ):
        two_shapes.resize(size).save("photo.jpg")
        code = example.replace('["a red square", "a blue circle"]', repr(phrases))
        printed = subprocess.check_output([sys.executable, "-c", code], text=True)
        expected = finder("photo.jpg", phrases, top_k=1)[0]["detections"]
        assert_same_detections(list(map(json.loads, printed.splitlines())), expected, 1e-3, 0.5)
