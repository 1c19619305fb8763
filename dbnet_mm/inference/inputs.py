"""The forms in which users hand over images, boxes and phrases."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, Union

import numpy as np
from PIL import Image

from dbnet_mm.inference.folders import describe_skipped, images_in, is_excluded
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike, read_lines
from dbnet_mm.utils.images import (
    ImageError,
    ImageFile,
    Photo,
    decoding,
    read_photo,
    to_eight_bits,
    to_rgb,
)
from dbnet_mm.utils.limits import MAX_PHRASES_PER_CALL, MAX_PIXELS, MAX_REGIONS_PER_IMAGE

if TYPE_CHECKING:
    from torch import Tensor

ImageLike = Union[ImageFile, IO[bytes], np.ndarray, "Tensor", Image.Image]
Images = ImageLike | Iterable[ImageLike]
# An image that its owner can no longer change: a file to decode, its pixels, or why it has none.
Source = ImageFile | Photo | ImageError

_ABBREVIATIONS = frozenset(
    "approx ave blvd bros capt co col corp dept dr etc fig fl ft gen gov inc jr lb lbs lt ltd mr "
    "mrs ms mt no oz prof rd rev sen sgt sq sr st ste univ vol vs".split()
)
_LONGEST_LISTED_NAME = 3  # words


def _is_array(image: Any) -> bool:
    torch = sys.modules.get("torch")  # the commands check their input before they import it
    return isinstance(image, np.ndarray) or (torch is not None and torch.is_tensor(image))


def _is_path(image: Any) -> bool:
    return isinstance(image, str | os.PathLike)


def is_single_image(images: Any) -> bool:
    if _is_path(images):
        return not os.path.isdir(os.path.expanduser(images))
    if _is_array(images):
        return images.ndim < 4
    is_file = isinstance(images, bytes | bytearray | memoryview) or hasattr(images, "read")
    return is_file or isinstance(images, Image.Image) or not isinstance(images, Iterable)


def _pixels_of_array(image: Any) -> np.ndarray:
    """Grey, RGB or RGBA. An array has its channels last; a tensor may have them first."""
    name = f"An array of {image.dtype} and shape {tuple(image.shape)}"
    if not isinstance(image, np.ndarray):
        if image.ndim == 3 and image.shape[0] in (1, 3, 4):
            image = image.permute(1, 2, 0)
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    array = image[..., 0] if image.ndim == 3 and image.shape[2] == 1 else image
    if not (array.size and array.ndim >= 2 and array.shape[2:] in ((), (3,), (4,))):
        raise ImageError(name, "expected the shape (H, W), (H, W, 3) or (H, W, 4)")
    if array.dtype.kind not in "buif" or not array.min() > -0.25:  # resampling undershoots 0
        raise ImageError(name, "expected brightness from 0 up, not normalized values or NaN")
    if array.dtype == np.uint8 and array.shape[2:] == (3,):
        return np.array(array, order="C")
    return to_rgb(Image.fromarray(to_eight_bits(array)))


def _snapshot(image: Any) -> Source:
    """Copy an image out of the caller's object, which may hold the next frame a moment later."""
    name = f"A {type(image).__name__}"
    try:
        with decoding(name):
            if isinstance(image, bytes | bytearray | memoryview):
                return bytes(image)
            if hasattr(image, "read") and isinstance(content := image.read(), bytes):
                return content
            if _is_array(image):
                return Photo.of(_pixels_of_array(image))
            if not isinstance(image, Image.Image):
                expected = "a path, bytes, a binary file, an array, a tensor or a PIL image"
                raise ImageError(name, f"expected {expected}")
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise ImageError(f"{name} of {image.size}", f"expected 1 to {MAX_PIXELS:,} pixels")
            return Photo.of(to_rgb(image))
    except ImageError as error:
        return error


def expand_images(
    images: Images, exclude: Sequence[str] = (), skipped: Counter[str] | None = None
) -> Iterator[Source]:
    """One entry an image, with folders opened. ``images`` is read only as far as needed."""
    skipped = Counter() if skipped is None else skipped
    items: Any = [images] if is_single_image(images) or _is_path(images) else images
    for item in items:
        if not _is_path(item):
            yield _snapshot(item)
        elif os.path.isdir(path := os.path.expanduser(item)):
            if not (found := images_in(Path(path), exclude, skipped)):
                raise InputError(f"There are no images in {item}. {describe_skipped(skipped)}")
            yield from found
        elif is_excluded(Path(path), Path(), exclude):
            skipped["excluded files"] += 1
        else:
            yield path


def decode(source: Source, least_side: int | None = None) -> Photo:
    if isinstance(source, ImageError):
        raise source
    return source if isinstance(source, Photo) else read_photo(source, least_side)


def checked_phrases(texts: str | Iterable[str]) -> list[str]:
    phrases = [texts] if isinstance(texts, str) else list(texts)
    if len(phrases) > MAX_PHRASES_PER_CALL:
        raise InputError(
            f"{len(phrases):,} phrases are past the limit of {MAX_PHRASES_PER_CALL:,}."
        )
    if not all(isinstance(phrase, str) for phrase in phrases):
        raise InputError("Phrases must be strings.")
    return phrases


def _listed_names(phrase: str) -> list[str]:
    """The names in "cat . dog ." or "a cat. a dog.", which is how other detectors are asked."""
    spaced = [part.strip(" .") for part in re.split(r"\s\.\s", phrase) if re.search(r"\w", part)]
    if len(spaced) > 1:
        return spaced
    names, start = [], 0
    for stop in re.finditer(r"(?<![\w.])([^\W\d]{2,})\.\s", phrase):
        if stop[1].lower() not in _ABBREVIATIONS:
            names.append(phrase[start : stop.end(1)].strip())
            start = stop.end()
    names = list(filter(None, [*names, phrase[start:].strip(" .")]))
    are_short = all(len(name.split()) <= _LONGEST_LISTED_NAME for name in names)
    return names if len(names) > 1 and are_short else []


def refuse_list(phrase: str, advice: str) -> None:
    """Refuse several names typed as one phrase, which would silently find nothing."""
    if names := _listed_names(phrase):
        shown = ", ".join(map(repr, names[:3])) + ", ..." * (len(names) > 3)
        raise InputError(f"{phrase!r} is a list ({shown}), not one phrase. {advice}")


def read_phrases(path: PathLike) -> list[str]:
    """One phrase a line. Blank lines, and white space around a phrase, are not part of it."""
    return [line.strip() for line in read_lines(Path(path)) if line.strip()]


def checked_boxes(boxes: Any, image: int = 0) -> np.ndarray:
    """One image's boxes as (N, 4) float32."""
    try:
        array = np.array(boxes.tolist() if _is_array(boxes) else boxes, np.float32)
    except (ValueError, TypeError):
        raise InputError(f"The boxes of image {image} are not rows of four numbers.") from None
    if not array.size:
        return array.reshape(0, 4)
    if array.ndim != 2 or array.shape[1] != 4 or len(array) > MAX_REGIONS_PER_IMAGE:
        raise InputError(
            f"The boxes of image {image} have the shape {array.shape}; expected (N, 4) with N "
            f"at most {MAX_REGIONS_PER_IMAGE:,}."
        )
    good = np.isfinite(array).all(1) & (array[:, 2:] > array[:, :2]).all(1)
    if not good.all():
        raise InputError(
            f"Box {good.argmin()} of image {image} is {array[good.argmin()].tolist()}; "
            "expected x1, y1, x2, y2 with x1 < x2 and y1 < y2."
        )
    return array


def boxes_per_image(boxes: Any) -> list[np.ndarray]:
    """One (N, 4) array for each image. A single image's may come bare."""
    first = np.shape(boxes[0]) if len(boxes) else ()
    is_bare = len(first) < 2 and first != (0,)
    return [checked_boxes(own, n) for n, own in enumerate([boxes] if is_bare else boxes)]


def phrases_per_image(texts: Any) -> list[str] | list[list[str]]:
    """A phrase or a list is asked of every image; a list of lists has one for each."""
    texts = [texts] if isinstance(texts, str) else list(texts)
    if any(isinstance(text, Sequence) and not isinstance(text, str) for text in texts):
        return list(map(checked_phrases, texts))
    return checked_phrases(texts)


def paired(items: Iterable[Any], values: Sequence[Any], what: str) -> Iterator[tuple[Any, Any]]:
    """Each image with its own value. The number of images may be unknown until their end."""
    count = 0
    for count, item in enumerate(items, 1):
        if count > len(values):
            raise InputError(f"There are more images than the {len(values)} lists of {what}.")
        yield item, values[count - 1]
    if count < len(values):
        raise InputError(f"There are {count} images but {len(values)} lists of {what}.")


class Job(NamedTuple):
    """One image, and what is asked of it."""

    source: Source
    phrases: list[str]
    boxes: np.ndarray | None = None


def jobs(sources: Iterable[Source], phrases: list, boxes: Any) -> Iterator[Job]:
    """``phrases`` is one list for all images, or a list of lists."""
    if phrases and isinstance(phrases[0], list):
        asked = (Job(*pair) for pair in paired(sources, phrases, "phrases"))
    else:
        asked = (Job(source, phrases) for source in sources)
    if boxes is None:
        return asked
    return (job._replace(boxes=own) for job, own in paired(asked, boxes_per_image(boxes), "boxes"))
