"""The one columnar form that every annotation format is read into."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from dbnet_mm.data.readers.annotations import SPLITS
from dbnet_mm.data.tables.columns import Ragged, Strings, ranges
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import write_json

UNUSED = len(SPLITS)


class TableInfo(msgspec.Struct, kw_only=True):
    """Where a table came from, and what is true of it as a whole."""

    source: str  # the annotation file, or the folder of a source that has many
    files: list[str]  # every file that was read, except the images
    digest: str  # identifies the annotations; result folders and model cards store it
    fixed_phrase_ids: bool  # the ids came with the source, as in the authors' files
    has_split: bool  # the split came with the source, and was not drawn at random
    has_classes: bool  # the phrases are class names, not descriptions
    federated: bool  # a phrase is absent only where absent_phrases says so, as in LVIS
    image_folders: list[str]  # where images were looked for
    summary: str  # the report, with a few examples of each case
    folder: str = ""  # the table's place in the cache
    stamp: str = ""  # sums up the sizes and times of the files when it was cached


@dataclass(frozen=True)
class PhraseTable:
    """N images, M annotated regions sorted by image, and P distinct phrases."""

    image_ids: np.ndarray  # (N,) int64
    image_paths: Strings
    image_splits: np.ndarray  # (N,) index into SPLITS, or UNUSED
    image_readable: np.ndarray  # (N,) bool
    image_upright: np.ndarray  # (N,) bool: the boxes were drawn after EXIF rotation
    image_digests: np.ndarray  # (N,) uint64 hash of the file's bytes; 0 where it was not read
    region_offsets: np.ndarray  # (N + 1,)
    boxes: np.ndarray  # (M, 4) float32, as annotated: not clipped
    region_phrases: np.ndarray  # (M,) index into phrases
    region_crowd: np.ndarray  # (M,) bool
    phrases: Strings
    phrase_ids: np.ndarray  # (P,) ascending; the ids in result files
    phrase_frequency: np.ndarray  # (P,) counts that came with the source, else empty
    absent_phrases: Ragged  # N rows of phrase indices; filled only for federated labels
    level1_queries: Ragged  # N rows of phrase indices if they came with the source, else none
    level2_queries: Ragged
    info: TableInfo

    def split_images(self, split: str) -> np.ndarray:
        """Indices of the images in ``split``, which may also be ``'all'``."""
        if split not in (*SPLITS, "all"):
            raise InputError(f"Unknown split {split!r}: use train, val, test or all.")
        if split == "all":
            return np.arange(len(self.image_ids))
        return np.flatnonzero(self.image_splits == SPLITS.index(split))

    def default_test_split(self) -> str:
        return next((s for s in ("test", "val") if len(self.split_images(s))), "test")

    def regions_of(self, image: int) -> slice:
        return slice(self.region_offsets[image], self.region_offsets[image + 1])

    def object_rows(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the images' regions, crowds aside, and each row's position in ``images``."""
        counts = np.diff(self.region_offsets)[images]
        regions = ranges(self.region_offsets[images], counts)
        keep = ~self.region_crowd[regions]
        return regions[keep], np.repeat(np.arange(len(images)), counts)[keep]

    def unverified_phrases(self, image: int) -> np.ndarray:
        """The phrases that nobody looked for in an image. Only federated labels have any."""
        if not self.info.federated:
            return np.zeros(0, np.int64)
        known = [self.region_phrases[self.regions_of(image)], self.absent_phrases[image]]
        return np.setdiff1d(np.arange(len(self.phrases)), np.concatenate(known))

    def save(self, folder: Path) -> None:
        for field in fields(self):
            column = getattr(self, field.name)
            column = column.rows if isinstance(column, Strings) else column
            if isinstance(column, Ragged):
                np.save(folder / f"{field.name}.offsets.npy", column.offsets)
                column = column.values
            if isinstance(column, np.ndarray):
                np.save(folder / f"{field.name}.npy", column)
        write_json(folder / "info.json", msgspec.to_builtins(self.info))

    @classmethod
    def load(cls, folder: Path) -> "PhraseTable":
        """Map the columns into memory, so that all workers share one copy."""

        def mapped(name: str) -> np.ndarray:
            return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))

        # The standard parser, because a path may hold bytes that are not UTF-8.
        info = msgspec.convert(json.loads((folder / "info.json").read_bytes()), TableInfo)
        columns: dict[str, Any] = {"info": info}
        for field in fields(cls):
            if field.type is np.ndarray:
                columns[field.name] = mapped(field.name)
            elif field.type in (Ragged, Strings):
                rows = Ragged(mapped(field.name), mapped(f"{field.name}.offsets"))
                columns[field.name] = Strings(rows) if field.type is Strings else rows
        return cls(**columns)
