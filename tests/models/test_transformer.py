import json
import shutil

import pytest
import torch
import transformers
from torch.nn import functional as F

from dbnet_mm.models import (
    OwlViTRegionPathway,
    OwlViTTextEncoder,
    SiglipRegionPathway,
    SiglipTextEncoder,
)
from dbnet_mm.models.transformer import ACTIVATIONS
from dbnet_mm.utils.errors import InputError


def test_activations_and_their_gradients():
    x = torch.linspace(-12, 12, 101, requires_grad=True)
    plain = {"quick_gelu": x * (1.702 * x).sigmoid()}
    plain["gelu_pytorch_tanh"] = F.gelu(x, approximate="tanh")
    for name, expected in plain.items():
        torch.testing.assert_close(ACTIVATIONS[name](x.detach().clone()), expected)
        slopes = (torch.autograd.grad(y.sum(), x) for y in (ACTIVATIONS[name](x + 0), expected))
        torch.testing.assert_close(*slopes)


@pytest.mark.parametrize(
    "kind, folder, name",
    [
        (OwlViTRegionPathway, "tiny_owlvit", "owlvit.vision_model"),
        (OwlViTTextEncoder, "tiny_owlv2", "owlv2.text_model"),
        (SiglipRegionPathway, "tiny_siglip", "vision_model"),
        (SiglipTextEncoder, "tiny_siglip", "text_model"),
    ],
)
def test_parameters_keep_the_order_that_optimizer_states_have(kind, folder, name, request):
    folder = request.getfixturevalue(folder)
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    theirs = getattr(transformers, architecture).from_pretrained(folder).get_submodule(name)
    expected = [n for n, _ in theirs.named_parameters() if "head.attention" not in n]
    assert [n for n, _ in kind(str(folder)).tower.named_parameters()] == expected


def test_a_config_that_cannot_be_built_is_refused(tiny_owlvit, tmp_path):
    folder = shutil.copytree(tiny_owlvit, tmp_path / "model")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace("quick_gelu", "mish"))
    with pytest.raises(InputError, match="config.json, vision_config: hidden_act must be"):
        OwlViTRegionPathway(str(folder))
