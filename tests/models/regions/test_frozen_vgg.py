"""The shortcuts of a frozen VGG on a CPU give what its plain layers give."""

import pytest
import torch
from torch import nn

from dbnet_mm.models import VGGBackbone
from dbnet_mm.models.regions.winograd import gains_from_winograd, winograd_convolve


@pytest.mark.parametrize("height, width", [(1, 1), (4, 8), (5, 6), (11, 3)])
def test_winograd_agrees_with_a_convolution_of_any_size(height, width):
    torch.manual_seed(height)
    conv = nn.Conv2d(3, 5, 3, padding=1).double()
    x = torch.randn(2, 3, height, width, dtype=torch.float64)
    torch.testing.assert_close(winograd_convolve(conv, x), conv(x))


def test_winograd_is_only_for_frozen_layers_in_float32():
    conv, x = nn.Conv2d(1, 256, 3, padding=1), torch.zeros(2, 1, 32, 32)
    assert not gains_from_winograd(conv, x)
    assert gains_from_winograd(conv.requires_grad_(False), x)
    with torch.autocast("cpu", torch.bfloat16):
        assert not gains_from_winograd(conv, x)


def test_a_frozen_trunk_gives_the_same_map_in_training():
    torch.manual_seed(0)
    vgg = VGGBackbone(channels=[4, 256], depths=[1, 1], out_channels=2, pool_size=1)
    vgg.requires_grad_(False)
    pixels = torch.randn(2, 3, 66, 70)
    torch.testing.assert_close(vgg.train()(pixels), vgg.eval()(pixels), atol=1e-4, rtol=0)


def test_repeated_regions_pass_fc6_once_and_keep_their_own_dropout():
    torch.manual_seed(0)
    vgg = VGGBackbone(channels=[4], depths=[1], out_channels=32, pool_size=2).train()
    pooled, rows, features = torch.randn(3, 4, 2, 2)[[2, 0, 2, 1, 0]], [], []
    vgg.fc6.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    for trunk_trains in (False, True):
        torch.manual_seed(1)
        features.append(vgg.top(pooled.requires_grad_(trunk_trains)))
    assert rows == [3, 5]
    torch.testing.assert_close(*features)
