"""An index on disk: FAISS files of region features, and a SQLite catalogue of their photos.

A segment file is written once and never changed. It belongs to the index from the transaction
that lists its photos, so a kill at any moment leaves at most an unlisted file.
"""

import json
import os
import sqlite3
import uuid
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import faiss
import numpy as np

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import atomic_file, remove_drafts

FORMAT_VERSION = 1
CATALOGUE_FILE = "catalogue.sqlite"
_SEGMENT_BYTES = 32 << 20
_LANES = 16  # FAISS vectorizes only dimensions that are multiples of this

_SCHEMA = """
CREATE TABLE settings (json TEXT NOT NULL);
CREATE TABLE photos (
    path BLOB PRIMARY KEY, stamp TEXT NOT NULL, boxes BLOB NOT NULL,
    segment TEXT NOT NULL, first_row INTEGER NOT NULL);
CREATE INDEX places ON photos (segment, first_row);
"""


class Photo(NamedTuple):
    path: str
    stamp: str  # changes when the file does
    boxes: np.ndarray  # (R, 4) float32


class Segment(NamedTuple):
    name: str
    photos: list[Photo]


def _padded(vectors: np.ndarray) -> np.ndarray:
    return np.pad(vectors.astype(np.float32), [(0, 0), (0, -vectors.shape[1] % _LANES)])


def _boxes(blob: bytes) -> np.ndarray:
    return np.frombuffer(blob, "<f4").reshape(-1, 4)


class IndexStore:
    """Any number of readers, and one writer at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._opened: dict[str, Any] = {}

    def exists(self) -> bool:
        return (self.folder / CATALOGUE_FILE).is_file()

    def create(self, settings: dict[str, Any]) -> None:
        with (
            atomic_file(self.folder / CATALOGUE_FILE) as draft,
            self._transaction(draft) as catalogue,
        ):
            catalogue.executescript(_SCHEMA)
            content = json.dumps({"format_version": FORMAT_VERSION} | settings)
            catalogue.execute("INSERT INTO settings VALUES (?)", [content])

    @contextmanager
    def _transaction(self, path: Path | None = None) -> Iterator[sqlite3.Connection]:
        """While a reader's lasts, no writer commits, so no segment of its view is deleted."""
        try:
            with closing(sqlite3.connect(path or self.folder / CATALOGUE_FILE, 120)) as db, db:
                db.execute("BEGIN")
                yield db
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.folder / CATALOGUE_FILE}: {error}.") from error

    def settings(self) -> dict[str, Any]:
        with self._transaction() as catalogue:
            settings = json.loads(catalogue.execute("SELECT json FROM settings").fetchone()[0])
        if settings["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.folder} was made by a newer dbnet_mm. Upgrade to use it.")
        return settings

    def stamps(self) -> dict[str, str]:
        with self._transaction() as catalogue:
            rows = catalogue.execute("SELECT path, stamp FROM photos")
            return {os.fsdecode(path): stamp for path, stamp in rows}

    def _file(self, name: str) -> Path:
        return self.folder / "segments" / f"{Path(name).name}.faiss"

    def _read(self, name: str) -> Any:
        try:
            return faiss.read_index(str(self._file(name)), faiss.IO_FLAG_MMAP_IFC)
        except RuntimeError:
            raise InputError(
                f"{self._file(name)} is missing or damaged. Build the index again in a new folder."
            ) from None

    def write_segment(self, photos: list[Photo], features: Sequence[np.ndarray]) -> Segment:
        """Store each photo's (R, D) features as float16. :meth:`commit` makes them count."""
        vectors = _padded(np.concatenate(features))
        index = faiss.index_factory(vectors.shape[1], "SQfp16", faiss.METRIC_INNER_PRODUCT)
        index.add(vectors)
        name = uuid.uuid4().hex
        with atomic_file(self._file(name)) as draft:
            draft.write_bytes(faiss.serialize_index(index).data)
        return Segment(name, photos)

    def commit(self, segments: Sequence[Segment], replacing: Collection[str] = ()) -> None:
        with self._transaction() as catalogue:
            catalogue.executemany("DELETE FROM photos WHERE segment = ?", [[n] for n in replacing])
            for name, photos in segments:
                first = 0
                for path, stamp, boxes in photos:
                    row = os.fsencode(path), stamp, boxes.astype("<f4").tobytes(), name, first
                    catalogue.execute("INSERT INTO photos VALUES (?, ?, ?, ?, ?)", row)
                    first += len(boxes)
        for name in replacing:
            self._file(name).unlink()

    def _repack(self, names: Sequence[str], without: Collection[str] = ()) -> None:
        photos, features = [], []
        with self._transaction() as catalogue:
            for name in names:
                segment = self._read(name)
                query = "SELECT path, stamp, boxes, first_row FROM photos WHERE segment = ?"
                for path, stamp, boxes, first in catalogue.execute(query, [name]):
                    if os.fsdecode(path) not in without:
                        photos.append(Photo(os.fsdecode(path), stamp, _boxes(boxes)))
                        features.append(segment.reconstruct_n(first, len(photos[-1].boxes)))
        self.commit([self.write_segment(photos, features)] if photos else [], replacing=names)

    def remove(self, paths: Collection[str]) -> None:
        with self._transaction() as catalogue:
            query = "SELECT segment FROM photos WHERE path = ?"
            names = {catalogue.execute(query, [os.fsencode(p)]).fetchone()[0] for p in paths}
        for name in names:
            self._repack([name], without=paths)

    @staticmethod
    def _names(catalogue: sqlite3.Connection) -> list[str]:
        return [name for (name,) in catalogue.execute("SELECT DISTINCT segment FROM photos")]

    def tidy(self) -> None:
        """Delete what a killed run left, and join small segments."""
        with self._transaction() as catalogue:
            names = set(self._names(catalogue))
        remove_drafts(self.folder / "segments")
        for file in self.folder.glob("segments/*.faiss"):
            if file.stem not in names:
                file.unlink()
        groups: list[list[str]] = []
        filled = _SEGMENT_BYTES
        for size, name in sorted((self._file(name).stat().st_size, name) for name in names):
            if filled + size > _SEGMENT_BYTES:
                groups.append([])
                filled = 0
            groups[-1].append(name)
            filled += size
        for group in groups:
            if len(group) > 1:
                self._repack(group)

    def _best_rows(self, query: np.ndarray, count: int) -> list[tuple[float, str, int]]:
        def search(name: str) -> tuple[np.ndarray, np.ndarray]:
            return self._opened[name].search(query, count)

        names = list(self._opened)
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # FAISS gives one query one thread
            scores, rows = map(np.hstack, zip(*pool.map(search, names), strict=True))
        best = np.argsort(-scores[0], kind="stable")[:count]
        return [(scores[0, i], names[i // count], int(rows[0, i])) for i in best if rows[0, i] >= 0]

    def search(self, weights: np.ndarray, count: int) -> list[tuple[float, str, list[float]]]:
        """The ``count`` photos with the largest inner products: (product, path, box) of each."""
        query = "SELECT path, boxes, first_row FROM photos WHERE segment = ? AND first_row <= ? "
        query += "AND length(boxes) ORDER BY first_row DESC LIMIT 1"
        with self._transaction() as catalogue:
            self._opened = {n: self._opened.get(n) or self._read(n) for n in self._names(catalogue)}
            total = sum(segment.ntotal for segment in self._opened.values())
            found: dict[bytes, tuple[float, str, list[float]]] = {}
            depth = 0
            while len(found) < count and depth < total:  # a photo may hold many of the best rows
                depth = min(8 * max(depth, count), total)
                for product, name, row in self._best_rows(_padded(weights[None]), depth):
                    path, boxes, first = catalogue.execute(query, [name, row]).fetchone()
                    hit = float(product), os.fsdecode(path), _boxes(boxes)[row - first].tolist()
                    found.setdefault(path, hit)
                    if len(found) == count:
                        break
        return sorted(found.values(), key=lambda hit: (-hit[0], hit[1]))
