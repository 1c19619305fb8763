import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from dbnet_mm.models.runtime import precision, winograd


@pytest.mark.parametrize("shape", [(1, 40, 44), (2, 37, 41), (70, 7, 7), (1, 1, 403), (1, 5, 5)])
@torch.no_grad()
def test_it_equals_the_plain_convolution_at_any_size(shape, monkeypatch):
    monkeypatch.setattr(winograd, "_VALUES_AT_A_TIME", 1 << 16)
    torch.manual_seed(0)
    layer = nn.Conv2d(128, 40, 3, padding=1, bias=shape[0] == 1)
    x = torch.randn(shape[0], 128, *shape[1:]).relu()
    bias = None if layer.bias is None else layer.bias.double()
    expected = F.conv2d(x.double(), layer.weight.double(), bias, padding=1).float()
    torch.testing.assert_close(winograd.WinogradForward(layer)(x), expected, atol=2e-5, rtol=0)


def test_it_is_the_default_for_wide_layers_only_and_never_in_fp32(monkeypatch):
    monkeypatch.setattr(precision, "gains_from_bfloat16", lambda _: False)
    wide, strided = nn.Conv2d(128, 8, 3, padding=1), nn.Conv2d(128, 8, 3, 2, 1)
    layers = nn.ModuleList([wide, strided, nn.Conv2d(64, 8, 3, padding=1)])
    for name, expected in (("auto", [True, False, False]), ("fp32", [False] * 3)):
        precision.store_in_precision(own := copy.deepcopy(layers), name, torch.device("cpu"))
        assert [isinstance(c.forward, winograd.WinogradForward) for c in own] == expected
