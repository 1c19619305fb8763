import random

import pytest
import torch

from dbnet_mm.models import CharCNN


@pytest.mark.parametrize("seed", range(3))
def test_convolving_distinct_windows_gives_the_same_values_and_gradients(seed):
    rng, words = random.Random(seed), "a the red dog on grass 7 !".split()
    phrases = [" ".join(rng.choices(words, k=rng.randint(1, 40))) for _ in range(1 + 4 * seed)]
    torch.manual_seed(seed)
    encoder = CharCNN(128, channels=[6] * 6, out_channels=4)
    tokens, results = encoder.tokenize(phrases), []
    for convolve in (encoder.convolve, encoder.convolve_distinct):
        values = convolve(tokens)
        results.append((values, torch.autograd.grad(values.mean(), encoder.convs.parameters())))
    torch.testing.assert_close(*results)
