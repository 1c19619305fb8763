import numpy as np
import pytest
import torch
from helpers import noise
from torch.nn import functional as F

from dbnet_mm.models import ImagePreprocessor, SiglipRegionPathway, SiglipTextEncoder
from dbnet_mm.models.regions.siglip import patch_shares
from dbnet_mm.ops.boxes import Boxes


def test_patch_shares_by_hand():
    shares = patch_shares(torch.tensor([[[0.25, 0, 1, 0.25], [0.3, 0.3, 0.3, 0.3]]]), 2)
    assert shares.tolist() == [[[0.25, 0.5, 0, 0], [0, 0, 0, 0]]]


@pytest.mark.parametrize("bgr", [False, True])
@torch.no_grad()
def test_the_whole_photos_box_equals_transformers(tiny_siglip, bgr):
    from transformers import AutoModel

    image = torch.from_numpy(noise(90, 50)).permute(2, 0, 1)
    batch = ImagePreprocessor(bgr=bgr, size_divisor=64)([image], resize=False)  # pads to 128x64
    boxes = Boxes(torch.tensor([[[0.0, 0, 90, 50], [0, 0, 20, 20]]]), torch.ones(1, 2).bool())
    features = SiglipRegionPathway(str(tiny_siglip), 3, 2).eval()(batch, boxes).features[0]
    encoder = SiglipTextEncoder(str(tiny_siglip)).eval()
    tokens = encoder.tokenize(["A dog", "狗"])

    pixels = F.interpolate(image[None] / 127.5 - 1, (32, 32), mode="bicubic", antialias=True)
    theirs = AutoModel.from_pretrained(tiny_siglip)(input_ids=tokens, pixel_values=pixels)
    np.testing.assert_allclose(features[0], 5 * theirs.image_embeds[0], atol=1e-4)
    np.testing.assert_allclose(encoder(tokens), theirs.text_embeds, atol=1e-5)
    corner = features[1] - 2 * theirs.image_embeds[0]
    assert corner.norm() == pytest.approx(3, abs=1e-4)
    assert not torch.allclose(features[1], features[0], atol=0.05)
