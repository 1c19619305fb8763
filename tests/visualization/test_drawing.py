import resource
from pathlib import Path

import pytest
from helpers import noise, save_image
from PIL import Image

from dbnet_mm.visualization.drawing import save_picture

SUFFIXES = ".jpg", ".png", ".webp"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_picture_replaces_only_its_own_earlier_version(suffix):
    picture, path = Image.fromarray(noise(600, 400)), save_image(Path(f"x{suffix}"))
    before = path.read_bytes()
    photos = "2023/IMG_1.jpg", "2024/IMG_1.jpg", "2024/../2023/IMG_1.jpg", None, None
    stems = [save_picture(picture, path, photo).stem for photo in photos]
    assert stems == ["x_2", "x_3", "x_2", "x_4", "x_4"] and path.read_bytes() == before
    assert b"IMG_1" not in Path(f"x_2{suffix}").read_bytes()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_keeps_the_good_picture(suffix):
    picture = Image.fromarray(noise(128, 96))
    path = save_picture(picture, f"x{suffix}")
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=f"too large.*x{suffix}"):
            save_picture(picture, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in Path().iterdir()] == [before]
