"""Decoding images. Every interface sees the same pixels: upright, 8-bit RGB."""

import io
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike
from dbnet_mm.utils.limits import MAX_PIXELS

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .bmp .dib .gif .tif .tiff .webp .avif .heic .heif .hif "
    ".jp2 .j2k .j2c .jpc .jpf .jpx .ppm .pgm .pbm .pnm .pfm .pcx .tga .sgi .ras .psd .qoi .dds "
    ".ico .fit .fits .xbm .xpm".split()
)
# Many of these are TIFF files, in which Pillow would find the thumbnail and not the photo.
RAW_SUFFIXES = frozenset(
    ".3fr .arw .cr2 .cr3 .crw .dng .erf .iiq .kdc .mrw .nef .nrw .orf .pef .raf .raw .rw2 .rwl "
    ".sr2 .srw .x3f".split()
)
_BIT_DEPTHS = 8, 10, 12, 14, 16

ImageFile = PathLike | bytes  # a path, or a file's content

pillow_heif.register_heif_opener()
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


class Photo(NamedTuple):
    """A decoded image. Boxes are always given in its full ``size``."""

    pixels: Any  # (H, W, 3) uint8 RGB, upright, perhaps reduced: an array, or a tensor on a GPU
    size: tuple[int, int]  # width and height, upright and not reduced
    path: str | None = None
    pages: int = 1  # in its file, of which this is the first

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Photo":
        return cls(pixels, (pixels.shape[1], pixels.shape[0]))

    def as_array(self) -> np.ndarray:
        """The pixels, fetched from the GPU if they were decoded there."""
        return self.pixels if isinstance(self.pixels, np.ndarray) else self.pixels.cpu().numpy()

    @property
    def scale(self) -> np.ndarray:
        """(4,) multiply a box by this to find it in ``pixels``."""
        return np.tile(np.divide(self.pixels.shape[1::-1], self.size), 2).astype(np.float32)


@contextmanager
def decoding(name: PathLike) -> Iterator[None]:
    """Turn whatever goes wrong with one image into an :class:`ImageError`."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(name, f"larger than the limit of {MAX_PIXELS:,} pixels") from None
    except FileNotFoundError:
        raise ImageError(name, "no such file") from None
    except UnidentifiedImageError:
        raise ImageError(name, "empty, or not an image that Pillow reads") from None
    except MemoryError:
        raise ImageError(name, "there is not enough memory to decode it") from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise ImageError(name, f"cannot be decoded ({str(error).strip()})") from None


@contextmanager
def open_image(file: ImageFile) -> Iterator[Image.Image]:
    """Read the header. Any failure, also while it is open, becomes an :class:`ImageError`."""
    name = f"An image of {len(file):,} bytes" if isinstance(file, bytes) else file
    if Path(name).suffix.lower() in RAW_SUFFIXES:
        raise ImageError(name, "a camera raw file; export it as JPEG or TIFF")
    with decoding(name), Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def orientation_of(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Scale by the smallest usual range that holds the values.

    Cameras store 10 to 14 bits in 16 without saying so, and floats run to 1 or to 255.
    """
    if values.dtype == np.uint8:
        return values
    values = np.nan_to_num(values, posinf=0).clip(min=0)
    top = float(values.max())
    if values.dtype.kind in "fb" and top < 2:  # resampling overshoots 1 a little
        full = 1.0
    else:
        full = next((2**bits - 1 for bits in _BIT_DEPTHS if top < 2**bits), top)
    return (values * np.float32(255 / full)).round().clip(max=255).astype(np.uint8)


def to_rgb(image: Image.Image, upright: bool = True) -> np.ndarray:
    """A new (H, W, 3) uint8 array. Transparent parts become white."""
    if upright and orientation_of(image) in range(2, 9):
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether a file that is not loaded yet has 16 bits in each colour channel."""
    layouts = (str(tile[3]) for tile in getattr(image, "tile", ()))
    return image.mode in ("RGB", "RGBA") and any(";16" in layout for layout in layouts)


def _decode_deep_colour(file: ImageFile, image: Image.Image) -> Image.Image:
    """Pillow keeps only each value's high byte, which leaves 12-bit data black."""
    import cv2

    content = file if isinstance(file, bytes) else Path(file).read_bytes()
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("damaged 16-bit data")
    colours = Image.fromarray(to_eight_bits(values[..., 2::-1]))
    if values.shape[2] == 4:
        colours.putalpha(Image.fromarray(to_eight_bits(values[..., 3])))
    if image.format == "PNG":  # a TIFF comes out of either library upright
        colours.getexif()[ExifTags.Base.Orientation] = orientation_of(image)
    return colours


def read_photo(file: ImageFile, least_side: int | None = None, upright: bool = True) -> Photo:
    """Decode a file as :func:`to_rgb` does, or raise :class:`ImageError`.

    A large JPEG is decoded at a half, a quarter or an eighth, if its sides keep ``least_side``.
    """
    path = None if isinstance(file, bytes) else os.fspath(file)
    with open_image(file) as image:
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
        if least_side and image.format in ("JPEG", "MPO"):
            size = _upright_size(image) if upright else image.size
            image.draft(None, (least_side, least_side))
            return Photo(to_rgb(image, upright), size, path)
        if image.format in ("PNG", "TIFF") and _is_deep_colour(image):
            image = _decode_deep_colour(file, image)
        return Photo.of(to_rgb(image, upright))._replace(path=path, pages=pages)


def read_image(path: PathLike, upright: bool = True) -> np.ndarray:
    """A file's pixels, at full size."""
    return read_photo(path, upright=upright).pixels


def _upright_size(image: Image.Image) -> tuple[int, int]:
    is_sideways = image.format != "TIFF" and orientation_of(image) in range(5, 9)
    return (image.height, image.width) if is_sideways else image.size  # a TIFF opens upright


def image_size(path: PathLike, upright: bool = True) -> tuple[int, int]:
    """The width and height of :func:`read_image`'s result, without decoding it."""
    with open_image(path) as image:
        return _upright_size(image) if upright else image.size


def probe_image(path: Path) -> tuple[tuple[int, int], tuple[int, int]]:
    """Check that a file decodes. Returns its (width, height) as stored, and upright."""
    with open_image(path) as image:
        sizes = image.size, _upright_size(image)
        if image.format in ("JPEG", "MPO"):
            image.draft(None, (1, 1))  # an eighth of its size
        image.load()
    return sizes


def is_image(path: Path) -> bool:
    """Whether the content is that of a common format. For files whose name does not tell."""
    formats = "JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP", "JPEG2000", "AVIF", "HEIF"
    Image.init()
    try:
        with decoding(path), Image.open(path, formats=[f for f in formats if f in Image.OPEN]):
            return True
    except ImageError:
        return False
