import numpy as np
import pytest
import torch
from helpers import random_boxes

from dbnet_mm.models import RoIAlignExtractor, RoIPoolExtractor
from dbnet_mm.models.building import build
from dbnet_mm.models.regions.roi_extractors import exportable, pool_boxes
from dbnet_mm.ops.roi import as_rois

STRIDES = [4, 8, 16]


def mmdets_extractor(strides, **layer):
    layer = {"type": "RoIAlign", "output_size": 3, "use_torchvision": True} | layer
    return build(
        {"type": "SingleRoIExtractor", "roi_layer": layer}, out_channels=2, featmap_strides=strides
    )


@pytest.mark.parametrize("scale", [None, 1.5])
@pytest.mark.parametrize("layer", [{}, {"sampling_ratio": 2, "aligned": False}])
def test_our_roi_align_equals_mmdets(layer, scale):
    torch.manual_seed(0)
    maps = [torch.randn(2, 2, 400 // stride, 400 // stride) for stride in STRIDES]
    rois = as_rois(torch.from_numpy(random_boxes(np.random.default_rng(0), 2, 40, side=400)))
    theirs = mmdets_extractor(STRIDES, **layer)
    ours = exportable(theirs)
    assert isinstance(ours, RoIAlignExtractor)
    torch.testing.assert_close(
        ours(maps, rois, scale), theirs(maps, rois, scale), atol=1e-4, rtol=0
    )


def test_the_papers_pooling_takes_rois_in_any_order():
    features = torch.arange(32.0).view(2, 1, 4, 4)
    rois = torch.tensor([[1.0, 0, 0, 16, 16], [0, 0, 0, 64, 64]])
    assert RoIPoolExtractor(1, [16], 1)([features], rois).flatten().tolist() == [16 + 5, 15]


def test_boxes_stay_float32_beside_bfloat16_maps():
    step = (torch.arange(600) >= 517).bfloat16().expand(1, 2, 4, 600)
    with torch.autocast("cpu", torch.bfloat16):
        pooled = pool_boxes(mmdets_extractor([1]), [step], torch.tensor([[[517.4, 0, 518.9, 4]]]))
    # In bfloat16 the box would start at 516, where the map is still zero.
    assert pooled.dtype == torch.bfloat16 and (pooled == 1).all()
