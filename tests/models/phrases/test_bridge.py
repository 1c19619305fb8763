from types import SimpleNamespace

import torch
from torch.nn import functional as F

from dbnet_mm.models.phrases.bridge import TextBridge, fit_bridge


def test_a_foreign_phrase_gets_its_meanings_vector_and_a_native_one_keeps_its_own(tmp_path):
    torch.manual_seed(0)
    meanings, rotation = F.normalize(torch.randn(600, 16)), torch.linalg.qr(torch.randn(16, 16))[0]
    is_native = torch.arange(600) % 2 == 0
    sources = torch.column_stack([meanings @ rotation, ~is_native])  # a language is a direction
    towers = [SimpleNamespace(config_file=name) for name in (b"target", b"source")]
    path = tmp_path / "bridge.safetensors"
    path.write_bytes(fit_bridge(meanings[:500], sources[:500], is_native[:500], towers))

    meanings, sources, is_native = meanings[500:], sources[500:], is_native[500:]
    slightly_off = F.normalize(meanings + 0.1 * torch.randn(100, 16))
    own = torch.where(is_native[:, None], slightly_off, F.normalize(torch.randn(100, 16)))
    vectors = TextBridge(str(path), towers)(own, sources)
    torch.testing.assert_close(vectors[is_native], own[is_native])
    assert F.cosine_similarity(vectors, meanings)[~is_native].min() > 0.99
