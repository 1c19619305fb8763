"""What a reader hands over: the records of a source, before any cleaning."""

import hashlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from dbnet_mm.data.readers.finder import ImageFinder

Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Box = tuple[float, float, float, float]
SPLITS = ("train", "val", "test")


@dataclass
class ImageRecord:
    id: int
    path: Path
    size: tuple[int, int] | None  # recorded (width, height)


@dataclass
class Protocol:
    """What the authors' files fix in advance. Phrases are named by their ids."""

    phrase_ids: list[int]  # one for each of Annotations.texts, ascending
    frequency: list[int] | None = None  # position i is phrase id i + 1
    splits: dict[str, list[int]] = field(default_factory=dict)
    queries: dict[int, dict[int, list[int]]] = field(default_factory=dict)  # level, image id


class Annotations:
    """Images and regions, as a reader finds them.

    Args:
        source: the annotation file, for messages.
        format: the format's name.
        record: what ``add_region``'s record number counts, such as 'line'.
        trust_pixels: recorded image sizes are known to be wrong in this format.
    """

    def __init__(self, source: Path, format: str, record: str, trust_pixels: bool = False) -> None:
        self.source, self.format, self.record = source, format, record
        self.trust_pixels = trust_pixels
        self.protocol: Protocol | None = None
        self.drop_repeats = False
        self.has_classes = False
        self.images: list[ImageRecord] = []
        self.texts: list[str] = []
        self._image_index: dict[Path, int] = {}
        self._text_index: dict[str, int] = {}
        self._numbers = array("q")
        self._boxes = array("d")

    def add_image(
        self, path: Path, width: float | None, height: float | None, id: int | None = None
    ) -> int:
        """Returns the image's index. Records of one photo are merged."""
        index = self._image_index.setdefault(path, len(self.images))
        if index == len(self.images):
            size = (round(width), round(height)) if width and height else None
            self.images.append(ImageRecord(index + 1 if id is None else id, path, size))
        return index

    def add_text(self, text: str) -> int:
        index = self._text_index.setdefault(text, len(self.texts))
        if index == len(self.texts):
            self.texts.append(text)
        return index

    def add_region(self, image: int, text: int, box: Box, record: int, crowd: bool = False) -> None:
        self._numbers.extend((image, text, record, crowd))
        self._boxes.extend(box)

    def regions(self) -> "AnnotatedBoxes":
        numbers = np.frombuffer(self._numbers, np.int64).reshape(-1, 4)
        boxes = np.frombuffer(self._boxes, np.float64).reshape(-1, 4)
        return AnnotatedBoxes(
            numbers[:, 0], numbers[:, 1], numbers[:, 2], numbers[:, 3] != 0, boxes
        )

    def digest(self) -> str:
        """Identifies the annotations, wherever they lie and however their text is cleaned."""
        regions = self.regions()
        digest = hashlib.sha256(np.array([image.id for image in self.images]).tobytes())
        for column in (regions.image, regions.text, regions.boxes):
            digest.update(np.ascontiguousarray(column).data)
        digest.update("\0".join(self.texts).encode())
        return digest.hexdigest()[:32]


@dataclass(frozen=True)
class AnnotatedBoxes:
    """One row a region."""

    image: np.ndarray
    text: np.ndarray
    record: np.ndarray
    crowd: np.ndarray
    boxes: np.ndarray

    def __getitem__(self, rows: np.ndarray) -> "AnnotatedBoxes":
        return AnnotatedBoxes(*(column[rows] for column in vars(self).values()))


@dataclass(frozen=True)
class Reader:
    """How one format is read. Each format's module has one, named ``READER``."""

    read: Callable[[Path, ImageFinder], Annotations]
    companions: Callable[[Path], list[Path]]  # the other files that ``read`` opens
    phrases_are_final: bool = False  # spelling correction must leave them alone
