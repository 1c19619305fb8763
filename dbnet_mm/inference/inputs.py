"""The forms in which users hand over images, boxes and phrases."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike, read_lines
from dbnet_mm.utils.images import IMAGE_SUFFIXES, ImageError, read_image, to_rgb
from dbnet_mm.utils.limits import MAX_PHRASES_PER_CALL, MAX_PIXELS, MAX_REGIONS_PER_IMAGE

ImageLike = PathLike | np.ndarray | Image.Image


def _raise(error: OSError) -> None:
    raise error


def images_in(folder: Path) -> list[Path]:
    """Every image below ``folder``, sorted, without hidden files. An unreadable folder raises."""
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(files) if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    return found


def is_single_image(images: Any) -> bool:
    if isinstance(images, str | os.PathLike):
        return not os.path.isdir(images)
    return isinstance(images, Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)


def expand_images(images: ImageLike | Iterable[ImageLike]) -> list[ImageLike]:
    """One entry an image, with folders opened."""
    items: Any = [images] if is_single_image(images) or isinstance(images, str | Path) else images
    expanded: list[ImageLike] = []
    for item in items:
        if not (isinstance(item, str | os.PathLike) and os.path.isdir(item)):
            expanded.append(item)
        elif found := images_in(Path(item)):
            expanded += found
        else:
            raise InputError(f"There are no images in {item}.")
    return expanded


def name_of(image: ImageLike) -> str | None:
    return str(image) if isinstance(image, str | os.PathLike) else None


def pixels_of(image: ImageLike) -> np.ndarray:
    """(H, W, 3) uint8 RGB, upright. An array is grey, RGB or RGBA, of 8 or 16 bits."""
    if isinstance(image, str | os.PathLike):
        return read_image(image)
    if isinstance(image, np.ndarray):
        array = image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image
        is_picture = array.size and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))
        if not is_picture or array.dtype not in (np.uint8, np.uint16):
            raise ImageError(
                f"An array of {image.dtype} and shape {image.shape}",
                "expected uint8 or uint16 of shape (H, W), (H, W, 3) or (H, W, 4)",
            )
        image = Image.fromarray(array if array.dtype == np.uint8 else (array >> 8).astype("u1"))
    if not isinstance(image, Image.Image):
        raise ImageError(f"A {type(image).__name__}", "expected a path, an array or a PIL image")
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ImageError(f"An image of {image.size}", f"expected 1 to {MAX_PIXELS:,} pixels")
    return to_rgb(image)


def checked_phrases(texts: str | Iterable[str]) -> list[str]:
    phrases = [texts] if isinstance(texts, str) else list(texts)
    if len(phrases) > MAX_PHRASES_PER_CALL:
        raise InputError(
            f"{len(phrases):,} phrases are past the limit of {MAX_PHRASES_PER_CALL:,}."
        )
    if not all(isinstance(phrase, str) for phrase in phrases):
        raise InputError("Phrases must be strings.")
    return phrases


def read_phrases(path: Path) -> list[str]:
    """One phrase a line. Blank lines, and white space around a phrase, are not part of it."""
    return [line.strip() for line in read_lines(path) if line.strip()]


def checked_boxes(boxes: Any, count: int) -> list[np.ndarray]:
    """One (N, 4) array for each of ``count`` images. A single image's may come bare."""
    if count == 1 and not (len(boxes) == 1 and np.ndim(boxes[0]) == 2):
        boxes = [boxes]
    if len(boxes) != count:
        raise InputError(f"There are {count} images but {len(boxes)} lists of boxes.")
    arrays = [np.array(b, np.float32) if len(b) else np.zeros((0, 4), np.float32) for b in boxes]
    for index, array in enumerate(arrays):
        if array.ndim != 2 or array.shape[1] != 4 or len(array) > MAX_REGIONS_PER_IMAGE:
            raise InputError(
                f"The boxes of image {index} have the shape {array.shape}; expected (N, 4) with N "
                f"at most {MAX_REGIONS_PER_IMAGE:,}."
            )
        good = np.isfinite(array).all(1) & (array[:, 2:] > array[:, :2]).all(1)
        if not good.all():
            raise InputError(
                f"Box {good.argmin()} of image {index} is {array[good.argmin()].tolist()}; "
                "expected x1, y1, x2, y2 with x1 < x2 and y1 < y2."
            )
    return arrays


def phrases_per_image(texts: Any, count: int) -> list[list[str]]:
    """A phrase or a list is asked of every image; a list of lists has one for each."""
    texts = texts if isinstance(texts, str) else list(texts)
    if isinstance(texts, str) or not any(
        isinstance(t, Sequence) and not isinstance(t, str) for t in texts
    ):
        return [checked_phrases(texts)] * count
    if len(texts) != count:
        raise InputError(f"There are {count} images but {len(texts)} lists of phrases.")
    return list(map(checked_phrases, texts))
