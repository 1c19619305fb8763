from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import save_image
from PIL import Image

from dbnet_mm.utils.images import ImageError, probe_image, read_image, read_photo

RAMP = np.linspace(0, 255, 24).round().astype(np.uint8).reshape(4, 6)


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_every_bit_depth_in_sixteen_bits_keeps_its_brightness(bits, suffix):
    colour = np.dstack([RAMP, RAMP // 2, RAMP // 4])
    for eight, expected in ((RAMP, np.dstack([RAMP] * 3)), (colour[..., ::-1], colour)):
        cv2.imwrite(f"x{suffix}", np.round(eight / 255 * (2**bits - 1)).astype(np.uint16))
        np.testing.assert_array_equal(read_image(f"x{suffix}"), expected)


@pytest.mark.parametrize("full", [1, 255, 4095])
def test_floats(full):
    Image.fromarray((RAMP / 255 * full).astype(np.float32)).save("x.tif")
    np.testing.assert_array_equal(read_image("x.tif")[..., 0], RAMP)


@pytest.mark.parametrize("name", ["x.heic", "x.jpg", "x.png", "x.tif", "x.webp"])
def test_a_phone_photo_is_turned_once(name, two_shapes):
    two_shapes.transpose(Image.Transpose.ROTATE_90).save(name, exif=turned(6).tobytes())
    for file in (name, Path(name).read_bytes()):
        photo = read_photo(file, least_side=96)
        assert photo.size == (128, 96) == probe_image(Path(name))[1]
        assert np.abs(photo.pixels - np.array(two_shapes, int)).mean() < 3


def test_a_large_jpeg_is_decoded_at_reduced_size():
    Image.new("RGB", (1601, 800)).save("x.jpg", exif=turned(6))
    for side, shape in (
        (None, (1601, 800)),
        (401, (1601, 800)),
        (400, (801, 400)),
        (9, (201, 100)),
    ):
        photo = read_photo("x.jpg", side)
        assert photo.pixels.shape[:2] == shape and photo.size == (800, 1601)
    np.testing.assert_allclose(photo.scale * [800, 1601, 0, 0], [100, 201, 0, 0], rtol=1e-6)


def test_pages_are_counted(two_shapes):
    two_shapes.save("x.tif", save_all=True, append_images=[two_shapes] * 2)
    assert read_photo("x.tif").pages == 3


def test_a_raw_file_is_not_mistaken_for_its_thumbnail():
    with pytest.raises(ImageError, match="x.NEF: a camera raw file"):
        read_image(save_image(Path("x.tif")).rename("x.NEF"))


@pytest.mark.parametrize("name", ["x.heic", "x.jpg", "x.png", "x.jp2"])
def test_a_truncated_file_is_named(name):
    content = save_image(Path(name)).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    with pytest.raises(ImageError, match=name):
        read_image(name)
