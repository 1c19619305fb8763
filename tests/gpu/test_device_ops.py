"""The functions that have a branch of their own for a GPU."""

from functools import partial

import device_work
import numpy as np
import pytest
import torch
from device_work import call, decode
from helpers import noise, random_boxes, save_image
from PIL import Image

from dbnet_mm.models import RoIAlignExtractor, RoIPoolExtractor
from dbnet_mm.models.postprocessing import Cut
from dbnet_mm.ops.roi import as_rois
from dbnet_mm.utils.images import read_photo


@pytest.mark.parametrize("seed", range(4))
def test_nms_of_a_batch_equals_torchvisions_with_one_wait(seed, on_both):
    rng = np.random.default_rng(seed)
    boxes = torch.from_numpy(random_boxes(rng, 3, 150))
    usable = torch.from_numpy(rng.random((3, 150)) < [[0.9], [0.2], [0]])
    settings = rng.uniform(0.1, 0.8), (5, 1000)[seed % 2]
    (expected, _), (found, waits) = on_both(call, device_work.suppress, boxes, usable, *settings)
    torch.testing.assert_close(found, expected)
    assert len(waits) == 1


def test_nms_is_exact_along_a_chain_longer_than_its_first_sweeps(on_device):
    """Each box removes only the next, so whether the last stays depends on all the others."""
    boxes = torch.tensor([[[n, 0.0, n + 2, 1] for n in range(121)]])
    usable = torch.ones(1, 121, dtype=torch.bool)
    (kept, _), waits = on_device(call, device_work.suppress, boxes, usable, 0.3, 1000)
    assert kept[0, :, 0].tolist() == list(range(0, 121, 2)) and len(waits) == 2


@pytest.mark.parametrize(
    "cuts",
    [[Cut(0.9), Cut(0.3, 0.2)], [Cut(0.5, 0.0, 3)], [Cut(0.8, 0.1, 40)], [Cut(0.5, 1.0)]],
    ids=["two", "few", "many", "nothing"],
)
def test_selection_equals_the_cpus(cuts, on_both):
    rng = np.random.default_rng(0)
    boxes = torch.from_numpy(random_boxes(rng, 3, 130))
    logits = torch.from_numpy(rng.normal(size=(3, 7, 130)).astype("f4"))
    logits[1, :, 50:] = logits[2] = -torch.inf
    (expected, _), (found, waits) = on_both(call, device_work.select, boxes, logits, cuts)
    torch.testing.assert_close(found, expected)
    assert len(waits) <= len(cuts) + 1


@pytest.mark.parametrize(
    "kind",
    [RoIPoolExtractor, RoIAlignExtractor, partial(RoIAlignExtractor, sampling_ratio=0)],
    ids=["pool", "align", "adaptive"],
)
def test_pooling_from_a_pyramid_needs_no_wait(kind, on_both):
    rois = as_rois(torch.from_numpy(random_boxes(np.random.default_rng(0), 2, 20, side=60)))
    maps = torch.randn(2, 3, 32, 32), torch.randn(2, 3, 16, 16), torch.randn(2, 3, 8, 8)
    extractor = kind(3, [4, 8, 16], 2, finest_scale=10)
    (expected, _), (found, waits) = on_both(call, device_work.pool, extractor, rois, *maps)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert not waits


def smooth_photo(path, orientation=1, mode="RGB", **settings):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.fromarray(noise(5, 4)).resize((203, 161), Image.Resampling.BICUBIC)
    image.convert(mode).save(path, exif=exif, quality=95, **settings)
    return path


@pytest.mark.parametrize("least_side", [1500, 40], ids=["whole", "a quarter"])
def test_jpegs_decode_upright_and_as_in_pillow(least_side, on_device, tmp_path):
    files = [smooth_photo(tmp_path / f"{n}.jpg", n) for n in range(1, 9)]
    files.append(smooth_photo(tmp_path / "grey.jpg", mode="L").read_bytes())
    photos, _ = on_device(decode, files, least_side)
    for file, (pixels, size) in zip(files, photos, strict=True):
        expected = read_photo(file, least_side)
        assert size == expected.size and pixels.shape == expected.pixels.shape
        assert np.abs(pixels.astype(int) - expected.pixels).mean() < 2


def test_unusual_and_damaged_files_are_left_to_pillow(on_device, tmp_path):
    files = [
        save_image(tmp_path / "a.png"),
        smooth_photo(tmp_path / "b.jpg", mode="CMYK"),
        smooth_photo(tmp_path / "c.jpg", progressive=True),
        smooth_photo(tmp_path / "d.jpg").read_bytes()[:-500],
    ]
    assert on_device(decode, files, 1500)[0] == [None] * 4
