"""Writing photos and their boxes as a dataset, for other tools and for ``--data``."""

import shutil
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image

from dbnet_mm.data.readers import coco, odvg, voc, yolo
from dbnet_mm.data.readers.annotations import LabelledPhoto
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike, atomic_folder
from dbnet_mm.utils.images import probe_image, read_image
from dbnet_mm.utils.outputs import check_output_folder, require_new_folder

_COMMON_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp")  # other tools all read these
_MAX_STEM_BYTES = 200


class Writer(Protocol):
    """What a format's module has, if the format can be written."""

    def photo_folder(self, position: int) -> str:
        """Where in the dataset the photo at this position goes."""

    def write(self, folder: Path, classes: Sequence[str], photos: Sequence[LabelledPhoto]) -> None:
        """Write the annotation files. The photos are in place."""


WRITERS: dict[str, Writer] = {"coco": coco, "yolo": yolo, "voc": voc, "odvg": odvg}


def _one_line(text: str) -> str:
    """XML cannot hold control characters, and a list of names cannot hold line breaks."""
    kept = (" " if unicodedata.category(c) in ("Cc", "Cs", "Cn") else c for c in text)
    return " ".join("".join(kept).split())


def _whole_pixels(boxes: Any, width: int, height: int) -> np.ndarray:
    """(N, 4) integers inside the photo, at least one pixel wide and high."""
    boxes = np.rint(np.asarray(boxes, float).reshape(-1, 4)).astype(int)
    low = boxes[:, :2].clip(0, [width - 1, height - 1])
    return np.hstack([low, boxes[:, 2:].clip(low + 1, [width, height])])


class LabelDataset:
    """A dataset while it is written. Photos are copied as they come; see :func:`label_dataset`."""

    def __init__(self, folder: Path, writer: Writer, classes: Sequence[str]) -> None:
        self._folder, self._writer = folder, writer
        self._labels = {name: index for index, name in enumerate(dict.fromkeys(classes))}
        self._photos: list[LabelledPhoto] = []
        self._stems: set[str] = set()

    def _free_stem(self, photo: Path) -> str:
        """Label files are named after their photos, so no two may share a name, in any case."""
        numbered = (f"{number}_{photo.stem}" for number in count(2))
        for stem in chain([photo.stem, f"{photo.absolute().parent.name}_{photo.stem}"], numbered):
            stem = _one_line(stem).replace("\\", "_").lstrip(". ")
            stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore").strip()
            if stem and (key := unicodedata.normalize("NFC", stem).lower()) not in self._stems:
                break
        self._stems.add(key)
        return stem

    def add(self, photo: PathLike, boxes: Any, names: Sequence[str]) -> None:
        """Add a photo with its boxes (N, 4), in its upright pixels, and each one's class."""
        photo = Path(photo)
        _, (width, height) = probe_image(photo)
        folder = self._folder / self._writer.photo_folder(len(self._photos))
        folder.mkdir(parents=True, exist_ok=True)
        if photo.suffix.lower() in _COMMON_SUFFIXES:
            copy = folder / (self._free_stem(photo) + photo.suffix.lower())
            shutil.copyfile(photo, copy)
        else:
            copy = folder / f"{self._free_stem(photo)}.png"
            Image.fromarray(read_image(photo)).save(copy, compress_level=1)
        rows = map(tuple, _whole_pixels(boxes, width, height).tolist())
        objects = [(self._labels[name], box) for name, box in zip(names, rows, strict=True)]
        self._photos.append(LabelledPhoto(copy, width, height, objects))

    def finish(self) -> None:
        if not self._photos:
            raise InputError("No photo could be read, so no labels were written.")
        self._writer.write(self._folder, list(map(_one_line, self._labels)), self._photos)


@contextmanager
def label_dataset(folder: PathLike, format: str, classes: Sequence[str]) -> Iterator[LabelDataset]:
    """Yield a dataset to add photos to. It appears in ``folder`` only if the block succeeds.

    The folder must be new or empty, because labels that someone has corrected may lie in it.
    """
    if format not in WRITERS:
        raise InputError(f"Labels are written as {', '.join(WRITERS)}, not as {format!r}.")
    require_new_folder(Path(folder))
    check_output_folder(folder)
    with atomic_folder(folder) as draft:
        dataset = LabelDataset(draft, WRITERS[format], classes)
        yield dataset
        dataset.finish()
        require_new_folder(Path(folder))  # files may have come while the photos were detected
