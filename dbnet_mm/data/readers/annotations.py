"""What passes between the formats and the rest: a source's records, before any cleaning."""

import hashlib
import math
import re
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np

from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.utils.errors import InputError

Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Box = tuple[float, float, float, float]  # x1, y1, x2, y2
BoxForm = Literal["corners", "size", "centre"]  # how a format writes a box's four numbers

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> str | None:
    """The split that a file or folder is named after, such as 'val' for 'instances_val2017'."""
    found = {SPLIT_NAMES.get(word) for word in re.findall("[a-z]+", name.lower())} - {None}
    return found.pop() if len(found) == 1 else None


def class_names(pairs: Iterable[tuple[object, str]], place: Path) -> dict[str, str]:
    """Class names by id, as phrases. An id may not stand for two names."""
    names: dict[str, str] = {}
    for id, name in pairs:
        if names.setdefault(str(id), name) != name:
            raise InputError(
                f"{place}: the class id {id} stands for both {names[str(id)]!r} and {name!r}."
            )
    return {id: name.replace("_", " ") for id, name in names.items()}


def rotated(box: Box, degrees: float) -> Box:
    """The upright box around ``box`` after it is turned about its centre, as CVAT turns it."""
    x1, y1, x2, y2 = box
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    half_width = round(((x2 - x1) * cos + (y2 - y1) * sin) / 2, 6)
    half_height = round(((x2 - x1) * sin + (y2 - y1) * cos) / 2, 6)
    return x - half_width, y - half_height, x + half_width, y + half_height


@dataclass
class ImageRecord:
    id: int  # the source's, or a running number where the source has no numeric ids
    key: str | None  # the id as the source writes it, if it has one
    path: Path
    size: tuple[int, int] | None  # recorded (width, height)


@dataclass
class Protocol:
    """What the authors' files fix in advance. Phrases are named by their ids."""

    phrase_ids: list[int]  # one for each of Annotations.texts, ascending
    frequency: list[int] | None = None  # position i is phrase id i + 1
    splits: dict[str, list[int]] = field(default_factory=dict)
    queries: dict[int, dict[int, list[int]]] = field(default_factory=dict)  # level, image id


@dataclass(frozen=True)
class AnnotatedBoxes:
    """A source's M regions, as columns."""

    image: np.ndarray  # (M,) index into Annotations.images
    text: np.ndarray  # (M,) index into Annotations.texts
    record: np.ndarray  # (M,) the number by which a message names the region
    crowd: np.ndarray  # (M,) bool: an area to ignore for this phrase, not an object
    boxes: np.ndarray  # (M, 4) float64

    def __getitem__(self, rows: np.ndarray) -> "AnnotatedBoxes":
        return AnnotatedBoxes(*(column[rows] for column in vars(self).values()))


@dataclass
class Annotations:
    """Images and regions, as a reader finds them."""

    source: Path  # the annotation file or folder, for messages
    format: str
    record: str  # what a region's record number counts, such as 'line'
    box_form: BoxForm
    relative: bool = False  # boxes are fractions of the image's size, not pixels
    trust_pixels: bool = False  # a few recorded image sizes are known to be wrong
    drop_repeats: bool = False  # the format repeats a phrase and box for each caption
    has_classes: bool = False  # the phrases are class names
    protocol: Protocol | None = None
    # Federated labels, as in LVIS: the (image, text) pairs that are known to be absent.
    # None means that a phrase is absent wherever it is not annotated.
    absent: list[tuple[int, int]] | None = None
    images: list[ImageRecord] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    splits: dict[str, list[int]] = field(default_factory=dict)  # the layout's own; image indices
    cases: dict[str, list[str]] = field(default_factory=dict)  # for the report, by kind

    def __post_init__(self) -> None:
        self._image_index: dict[Path, int] = {}
        self._text_index: dict[str, int] = {}
        # Flat arrays, because Visual Genome has five million regions.
        self._numbers = array("q")
        self._boxes = array("d")

    def add_image(
        self,
        path: Path,
        width: float | None = None,
        height: float | None = None,
        id: int | None = None,
        key: int | str | None = None,
    ) -> int:
        """Returns the image's index. Records of one photo are merged."""
        index = self._image_index.setdefault(path, len(self.images))
        if index == len(self.images):
            size = None
            if width and height and math.isfinite(width + height):
                size = round(width), round(height)
            key = id if key is None else key
            name = None if key is None else str(key)
            self.images.append(ImageRecord(index + 1 if id is None else id, name, path, size))
        return index

    def add_text(self, text: str) -> int:
        index = self._text_index.setdefault(text, len(self.texts))
        if index == len(self.texts):
            self.texts.append(text)
        return index

    def add_region(self, image: int, text: int, box: Box, record: int, crowd: bool = False) -> None:
        self._numbers.extend((image, text, record, crowd))
        self._boxes.extend(box)

    def note(self, kind: str, name: object) -> None:
        """Have the report name one case of a kind."""
        self.cases.setdefault(kind, []).append(str(name))

    def regions(self) -> AnnotatedBoxes:
        image, text, record, crowd = np.frombuffer(self._numbers, np.int64).reshape(-1, 4).T
        boxes = np.frombuffer(self._boxes, np.float64).reshape(-1, 4)
        return AnnotatedBoxes(image, text, record, crowd != 0, boxes)

    def digest(self) -> str:
        """Identifies the annotations, wherever they lie and however their text is cleaned.

        Result folders and model cards store it, so its value for a given source must not change.
        """
        regions = self.regions()
        digest = hashlib.sha256(np.array([image.id for image in self.images]).tobytes())
        for column in (regions.image, regions.text, regions.boxes):
            digest.update(np.ascontiguousarray(column).data)
        digest.update("\0".join(self.texts).encode())
        return digest.hexdigest()[:32]

    @classmethod
    def join(cls, source: Path, parts: dict[str, "Annotations"]) -> "Annotations":
        """One source from a file for each split."""
        first = next(iter(parts.values()))
        whole = replace(first, source=source, images=[], texts=[], splits={}, cases={}, absent=None)
        whole.has_classes = all(part.has_classes for part in parts.values())
        ids = [image.id for part in parts.values() for image in part.images]
        keep_ids = len(set(ids)) == len(ids)  # many tools number each file's images from 1
        for split, part in parts.items():
            whole.splits[split] = whole._extend(part, keep_ids)
        whole.drop_repeats |= len(whole.images) < len(ids)  # a photo is in two of the files
        return whole

    def _extend(self, part: "Annotations", keep_ids: bool) -> list[int]:
        """Add the records of ``part``. Returns the indices that its images have here."""
        images = []
        for image in part.images:
            width, height = image.size or (None, None)
            images.append(self.add_image(image.path, width, height, image.id if keep_ids else None))
        texts = [self.add_text(text) for text in part.texts]
        regions = part.regions()
        columns = np.array(images, int)[regions.image], np.array(texts, int)[regions.text]
        numbers = np.column_stack([*columns, regions.record, regions.crowd])
        self._numbers.frombytes(numbers.astype(np.int64).tobytes())
        self._boxes.frombytes(regions.boxes.tobytes())
        if part.absent is not None:
            self.absent = [*(self.absent or ()), *((images[i], texts[t]) for i, t in part.absent)]
        for kind, names in part.cases.items():
            self.cases.setdefault(kind, []).extend(names)
        return images


@dataclass(frozen=True)
class Reader:
    """How one format is read. Each format's module has one, named ``READER``."""

    read: Callable[[Path, ImageFinder], Annotations]
    # The files that ``read`` opens besides the one it is given. A change in one outdates the table.
    companions: Callable[[Path, ImageFinder], list[Path]] = lambda path, finder: []
    phrases_are_final: bool = False  # spelling correction must leave them alone


class LabelledPhoto(NamedTuple):
    """What a format's ``write`` gets for each photo."""

    path: Path  # where the photo lies in the new dataset
    width: int
    height: int
    objects: list[tuple[int, tuple[int, int, int, int]]]  # class index, and box in whole pixels
