"""The shortcuts of a frozen VGG on a CPU give what its plain layers give."""

import torch

from dbnet_mm.models import VGGBackbone


def test_a_frozen_trunk_gives_the_same_map_in_training_without_its_wide_convolution():
    torch.manual_seed(0)
    vgg = VGGBackbone(channels=[128, 8], depths=[1, 1], out_channels=2, pool_size=1)
    pixels, calls = torch.randn(2, 3, 66, 70), []
    wide = [layer for layer in vgg.features if isinstance(layer, torch.nn.Conv2d)][1]
    wide.register_forward_hook(lambda *_: calls.append("plain"))
    expected = vgg.train()(pixels)
    torch.testing.assert_close(vgg.requires_grad_(False)(pixels), expected, atol=1e-4, rtol=0)
    assert len(calls) == 1
    with torch.autocast("cpu", torch.bfloat16):
        vgg(pixels)
    assert len(calls) == 2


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
