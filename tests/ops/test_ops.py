import numpy as np
import pytest
import torch
from helpers import random_boxes
from torchvision.ops import box_iou, generalized_box_iou_loss, nms, roi_align

from dbnet_mm.ops.boxes import (
    apply_deltas,
    box_deltas,
    giou_loss,
    nearest_boxes,
    pad_boxes,
    pairwise_iou,
)
from dbnet_mm.ops.nms import nms_per_phrase, suppression_matrix
from dbnet_mm.ops.resize import resize_bicubic, resize_by_products
from dbnet_mm.ops.roi import align_by_product, as_rois, max_pool_rois


def test_iou_equals_torchvision():
    a, b = torch.from_numpy(random_boxes(np.random.default_rng(0), 2, 20))
    torch.testing.assert_close(pairwise_iou(a, b), box_iou(a, b))
    assert pairwise_iou(torch.zeros(1, 4), torch.zeros(1, 4)).item() == 0


def test_giou_equals_torchvision():
    a, b = torch.from_numpy(random_boxes(np.random.default_rng(0), 2, 50))
    torch.testing.assert_close(giou_loss(a, b), generalized_box_iou_loss(a, b))


def test_box_deltas_by_hand_and_back():
    boxes = torch.tensor([[0.0, 0, 10, 20], [0, 0, 0, 0]])
    targets = torch.tensor([[0.0, 5, 20, 15], [1, 1, 2, 2]])
    deltas = box_deltas(boxes, targets, torch.tensor([True, False]), (0.1, 0.2))
    growth = np.log(2) / 0.2
    np.testing.assert_allclose(deltas, [[5, 0, growth, -growth], [0, 0, 0, 0]], atol=1e-6)
    torch.testing.assert_close(apply_deltas(boxes, deltas, (0.1, 0.2))[0], targets[0])


def test_padding_keeps_room_for_images_without_boxes():
    assert pad_boxes([torch.zeros(0, 4)] * 2).valid.tolist() == [[False], [False]]


def test_nearest_box_falls_back_on_distance():
    candidates = torch.tensor([[[0.0, 0, 10, 10], [50, 50, 60, 60]]])
    targets = torch.tensor([[[5.0, 5, 45, 45], [70, 70, 80, 80]]])
    assert nearest_boxes(targets, candidates).tolist() == [[0, 1]]


@pytest.mark.parametrize("top_k", [None, 1, 5])
@pytest.mark.parametrize("seed", range(6))
def test_nms_equals_one_call_a_phrase(seed, top_k):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 200))
    boxes = (
        torch.from_numpy(random_boxes(rng, 2, count)) * torch.tensor(rng.uniform(0.9, 1.1)).float()
    )
    scores = torch.from_numpy(rng.normal(size=(2, 9, count)).astype("f4"))
    scores[scores < torch.linspace(-3, 3, 9)[:, None]] = -torch.inf
    kept, index, _ = nms_per_phrase(scores, suppression_matrix(boxes, 0.31), top_k)
    for image, phrase in np.ndindex(2, 9):
        row = scores[image, phrase]
        expected = nms(boxes[image], row, 0.31)
        expected = expected[row[expected] > -torch.inf][:top_k]
        used = kept[image, phrase] > -torch.inf
        assert index[image, phrase][used].tolist() == expected.tolist()
        assert kept[image, phrase][used].tolist() == row[expected].tolist()


def test_dense_roi_align_equals_torchvision():
    features = torch.randn(2, 5, 9, 12, generator=torch.Generator().manual_seed(0))
    boxes = torch.from_numpy(random_boxes(np.random.default_rng(0), 2, 30, side=120))
    expected = roi_align(features, list(boxes), 3, 1 / 16, 2, True)
    torch.testing.assert_close(
        align_by_product(features, boxes, 3, 16, 2), expected, atol=1e-5, rtol=0
    )


def test_max_pooling_includes_the_last_cell():
    features = torch.arange(16.0).view(1, 1, 4, 4)
    # Pixels 0 to 23 round to cells 0 and 1; pixel 24 would reach cell 2.
    pooled = max_pool_rois(features, as_rois(torch.tensor([[[0.0, 0, 24, 25]]])), 1, 16)
    assert pooled.item() == features[0, 0, 2, 1]


@pytest.mark.parametrize("size", [(20, 33), (96, 96), (301, 97)])
def test_the_exported_resize_gives_the_same_pixels(size):
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (1, 3, *size), np.uint8))
    assert torch.equal(resize_by_products(pixels, (96, 64)), resize_bicubic(pixels, (96, 64)))
