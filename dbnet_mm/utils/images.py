"""Decoding images. Every interface sees the same pixels: upright, 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike
from dbnet_mm.utils.limits import MAX_PIXELS

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .heic .heif".split()
)

# Pillow's own limit would refuse a 200-megapixel phone photo; ours is checked below.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class ImageError(InputError):
    """One image cannot be used."""

    def __init__(self, name: PathLike, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = str(name), cause

    def __str__(self) -> str:
        return f"{self.name}: {self.cause}"


@contextmanager
def _open(path: PathLike) -> Iterator[Image.Image]:
    too_large = f"larger than the limit of {MAX_PIXELS:,} pixels"
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise ImageError(path, too_large) from None
    except FileNotFoundError:
        raise ImageError(path, "no such file") from None
    except UnidentifiedImageError:
        raise ImageError(path, "empty, or not an image that Pillow reads") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ImageError(path, f"cannot be decoded ({error})") from None


def _is_turned(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9)


def to_rgb(image: Image.Image, upright: bool = True) -> np.ndarray:
    """(H, W, 3) uint8. Transparent parts become white; 16-bit values are scaled, not clipped."""
    if upright and _is_turned(image):
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        image = Image.fromarray(values * 255 if values.max() <= 1 else values)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def read_image(path: PathLike, upright: bool = True) -> np.ndarray:
    """Decode a file as :func:`to_rgb` does, or raise :class:`ImageError`."""
    with _open(path) as image:
        return to_rgb(image, upright)


def probe_image(path: Path) -> tuple[tuple[int, int], tuple[int, int]]:
    """Check that a file decodes. Returns its (width, height) as stored, and upright."""
    with _open(path) as image:
        stored = image.size
        sideways = image.getexif().get(ExifTags.Base.Orientation, 1) in range(5, 9)
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()
    return stored, (stored[1], stored[0]) if sideways else stored
