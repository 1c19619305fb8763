import random

import pytest
import torch

from dbnet_mm.models import CharCNN, DynamicClassifierHead
from dbnet_mm.utils.errors import InputError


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


def test_a_shallow_start_reads_a_word_alike_wherever_it_stands():
    torch.manual_seed(0)
    encoder = CharCNN(64, channels=[16, 16, 16, 16, 32, 32], out_channels=32, shallow_start=True)
    placed = [(16, "dog"), (40, "dog"), (16, "hat")]  # the pools step by 8 characters
    phrases = [("x" * place + word).ljust(64, "x") for place, word in placed]
    early, late, other = encoder(encoder.tokenize(phrases))
    torch.testing.assert_close(early, late)
    assert (early - other).norm() > 0.05 * early.norm()


def test_two_kinds_of_start_are_refused():
    with pytest.raises(InputError, match="init_std or shallow_start"):
        CharCNN(init_std=0.1, shallow_start=True)
    with pytest.raises(InputError, match="init_std or shallow_start"):
        DynamicClassifierHead(4, 4, init_std=0.1, shallow_start=True)


def test_a_shallow_head_passes_the_text_on_and_starts_undecided():
    head = DynamicClassifierHead(3, 5, hidden_channels=[3, 3], shallow_start=True)
    text = torch.tensor([[2.0, 0.0, -1.0]])
    torch.testing.assert_close(head.hidden_features(text), torch.tensor([[2, 0, -0.1 * 0.15]]))
    assert not any(part.any() for part in head(text))
