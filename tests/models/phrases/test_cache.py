import copy
import random
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from dbnet_mm.models.phrases.cache import PhraseCache

CPU = torch.device("cpu")


class Encoder:
    """Encodes '7' as the float32 row [7], and lists what it was asked."""

    def __init__(self):
        self.asked = []

    def __call__(self, phrases):
        self.asked.append("".join(phrases))
        time.sleep(0.001)  # lets other threads in
        return (torch.tensor([float(phrase) for phrase in phrases]),)

    def through(self, cache, phrases):
        return cache.get(list(phrases), self, CPU)[0].tolist()


def test_eviction_by_hand():
    cache, encoder = PhraseCache(max_bytes=3 * 4), Encoder()
    for phrases in ("121", "23", "31", "14", "4", "2", "56789", "9"):
        assert encoder.through(cache, phrases) == list(map(float, phrases))
    # Three rows fit. A fourth starts afresh with that call's phrases, even if they are too many.
    assert encoder.asked == ["12", "3", "14", "2", "56789"]


def test_it_empties_when_weights_may_have_changed():
    cache, frozen, encoder = PhraseCache(), PhraseCache(outlasts_training=True), Encoder()
    model = torch.nn.Sequential(cache, frozen)
    for change in (model.eval, model.train, lambda: model.load_state_dict({})):
        change()
        encoder.through(cache, "1")
        encoder.through(frozen, "2")
    assert encoder.asked == ["1", "2", "1", "1", "2"]


def test_a_copy_has_its_own_rows():
    cache, encoder = PhraseCache(), Encoder()
    encoder.through(cache, "1")
    copy.deepcopy(cache).load_state_dict({})
    assert encoder.through(cache, "1") == [1] and encoder.asked == ["1"]


def test_threads_get_their_own_phrases_rows():
    cache, encoder, rng = PhraseCache(max_bytes=40 * 4), Encoder(), random.Random(0)
    calls = [[rng.randrange(100) for _ in range(8)] for _ in range(100)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: encoder.through(cache, map(str, call)), calls)) == calls
