"""An index on disk: segment files of region features, and a SQLite catalogue of their photos.

A segment file is written once and never changed. It belongs to the index from the transaction
that lists its photos, so a kill at any moment leaves at most an unlisted file or unlisted rows,
which a search passes over and :meth:`IndexStore.tidy` deletes.
"""

import json
import os
import sqlite3
import uuid
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dbnet_mm.search.planning import FileState
from dbnet_mm.search.segments import Segment, write_segment
from dbnet_mm.storage.migrations import upgrade_catalogue
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import atomic_file, remove_drafts

FORMAT_VERSION = 2
CATALOGUE_FILE = "catalogue.sqlite"
_SEGMENT_BYTES = 32 << 20
_BOX_BYTES = 16

_SCHEMA = """
CREATE TABLE settings (json TEXT NOT NULL);
CREATE TABLE photos (
    path BLOB PRIMARY KEY, stamp TEXT NOT NULL, boxes BLOB NOT NULL,
    segment TEXT NOT NULL, first_row INTEGER NOT NULL, digest TEXT);
CREATE INDEX places ON photos (segment, first_row);
"""
_INSERT = "INSERT OR REPLACE INTO photos VALUES (?, ?, ?, ?, ?, ?)"


class Entry(NamedTuple):
    """A photo in the catalogue."""

    path: str
    state: FileState
    boxes: np.ndarray  # (R, 4) float32


class Batch(NamedTuple):
    """A segment file that is written, and the photos whose rows it holds, in order."""

    name: str
    entries: list[Entry]


class Candidate(NamedTuple):
    """A photo that a scan has reached."""

    product: float  # of its best row, to the rounding of the query; no later photo has more
    path: str
    boxes: np.ndarray  # (R, 4)
    vectors: np.ndarray  # (R, P) its features as stored


def _boxes(blob: bytes) -> np.ndarray:
    return np.frombuffer(blob, "<f4").reshape(-1, 4)


def _rung_of(name: str) -> int | None:
    """An 8-bit segment's name ends in its rung."""
    rung = name.partition("_")[2]
    return int(rung) if rung else None


class IndexStore:
    """Any number of readers, in any threads and processes, and one writer at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._opened: dict[str, Segment] = {}

    def exists(self) -> bool:
        return (self.folder / CATALOGUE_FILE).is_file()

    @contextmanager
    def _transaction(
        self, path: Path | None = None, writing: bool = False
    ) -> Iterator[sqlite3.Connection]:
        """While a reader's lasts, no writer commits, so no segment of its view is deleted."""
        try:
            with closing(sqlite3.connect(path or self.folder / CATALOGUE_FILE, 120)) as db, db:
                db.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                yield db
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.folder / CATALOGUE_FILE}: {error}.") from error

    def settings(self) -> dict[str, Any]:
        with self._transaction() as catalogue:
            settings = json.loads(catalogue.execute("SELECT json FROM settings").fetchone()[0])
        if settings["format_version"] > FORMAT_VERSION:
            raise InputError(f"{self.folder} was made by a newer dbnet_mm. Upgrade to use it.")
        return settings

    def save_settings(self, settings: dict[str, Any]) -> None:
        """Make the catalogue, or bring it up to today's format."""
        content = [json.dumps(settings | {"format_version": FORMAT_VERSION})]
        if not self.exists():
            with (
                atomic_file(self.folder / CATALOGUE_FILE) as draft,
                self._transaction(draft) as new,
            ):
                new.executescript(_SCHEMA)
                new.execute("INSERT INTO settings VALUES (?)", content)
            return
        version = self.settings()["format_version"]
        with self._transaction(writing=True) as catalogue:
            upgrade_catalogue(catalogue, version)
            catalogue.execute("UPDATE settings SET json = ?", content)

    def states(self) -> dict[str, FileState]:
        with self._transaction() as catalogue:
            rows = catalogue.execute("SELECT path, stamp, digest FROM photos")
            return {os.fsdecode(path): FileState(*state) for path, *state in rows}

    def _file(self, name: str) -> Path:
        return self.folder / "segments" / f"{Path(name).name}.faiss"

    def _read(self, name: str) -> Segment:
        return Segment.read(self._file(name), _rung_of(name))

    def write(self, entries: list[Entry], vectors: np.ndarray, rung: int | None) -> Batch:
        """Store the photos' rows (N, P). :meth:`commit` makes them count."""
        name = uuid.uuid4().hex + ("" if rung is None else f"_{rung}")
        write_segment(self._file(name), vectors, rung)
        return Batch(name, entries)

    def commit(self, batches: Sequence[Batch]) -> None:
        """List the photos, in place of any earlier entries for their paths."""
        with self._transaction(writing=True) as catalogue:
            for name, entries in batches:
                first = 0
                for path, (stamp, digest), boxes in entries:
                    blob = boxes.astype("<f4").tobytes()
                    catalogue.execute(
                        _INSERT, [os.fsencode(path), stamp, blob, name, first, digest]
                    )
                    first += len(boxes)

    def rearrange(self, moved: Mapping[str, tuple[str, str]], removed: Collection[str]) -> None:
        """Give photos a new path and stamp, and unlist others, all at once."""
        query = "SELECT boxes, segment, first_row, digest FROM photos WHERE path = ?"
        with self._transaction(writing=True) as catalogue:
            rows = [
                (os.fsencode(new), stamp, *catalogue.execute(query, [os.fsencode(old)]).fetchone())
                for old, (new, stamp) in moved.items()
            ]
            gone = [[os.fsencode(path)] for path in (*moved, *removed)]
            catalogue.executemany("DELETE FROM photos WHERE path = ?", gone)
            catalogue.executemany(_INSERT, rows)

    def _repack(self, names: Sequence[str]) -> None:
        """Copy the listed rows of segments on one rung into a new segment."""
        query = "SELECT path, stamp, digest, boxes, first_row FROM photos WHERE segment = ?"
        entries, vectors = [], []
        with self._transaction() as catalogue:
            for name in names:
                segment = self._read(name)
                for path, stamp, digest, blob, first in catalogue.execute(query, [name]):
                    entries.append(Entry(os.fsdecode(path), FileState(stamp, digest), _boxes(blob)))
                    vectors.append(segment.rows(first, len(blob) // _BOX_BYTES))
        self.commit([self.write(entries, np.concatenate(vectors), _rung_of(names[0]))])
        for name in names:
            self._file(name).unlink()

    def tidy(self) -> None:
        """Delete what is unlisted, and join small segments."""
        query = f"SELECT segment, sum(length(boxes)) / {_BOX_BYTES} FROM photos GROUP BY segment"
        with self._transaction() as catalogue:
            listed_rows = dict(catalogue.execute(query))
        remove_drafts(self.folder / "segments")
        for file in self.folder.glob("segments/*.faiss"):
            if file.stem not in listed_rows:
                file.unlink()
        has_gaps = {name for name, n in listed_rows.items() if n < self._read(name).index.ntotal}
        sizes = {name: self._file(name).stat().st_size for name in listed_rows}
        ordered = sorted(sizes, key=lambda name: (_rung_of(name) or 0, sizes[name], name))
        for _, names in groupby(ordered, _rung_of):
            groups: list[list[str]] = [[]]
            for name in names:
                if groups[-1] and sum(sizes[n] for n in (*groups[-1], name)) > _SEGMENT_BYTES:
                    groups.append([])
                groups[-1].append(name)
            for group in groups:
                if len(group) > 1 or group[0] in has_gaps:
                    self._repack(group)

    def _segments(self, catalogue: sqlite3.Connection) -> dict[str, Segment]:
        """The segments of this reader's view. The dict is never changed, so threads may share."""
        names = catalogue.execute("SELECT DISTINCT segment FROM photos WHERE length(boxes)")
        known = self._opened
        self._opened = own = {name: known.get(name) or self._read(name) for (name,) in names}
        return own

    def sample(self, count: int) -> list[np.ndarray]:
        """The rows (R, P) of up to ``count`` photos, spread evenly over the paths."""
        query = "SELECT segment, first_row, length(boxes) FROM photos WHERE length(boxes) "
        with self._transaction() as catalogue:
            segments = self._segments(catalogue)
            places = catalogue.execute(query + "ORDER BY path").fetchall()
            chosen = places[:: max(-(-len(places) // count), 1)]
            return [segments[name].rows(first, size // _BOX_BYTES) for name, first, size in chosen]

    def scan(self, query: np.ndarray, depth: int) -> Generator[Candidate, None, None]:
        """Every photo, by its best product with ``query`` (P,). Close it when you have enough.

        The best ``depth`` rows are fetched at first, and more only if their photos run out.
        """
        owner = "SELECT path, boxes, first_row FROM photos WHERE segment = ? AND first_row <= ? "
        owner += "AND length(boxes) ORDER BY first_row DESC LIMIT 1"
        with self._transaction() as catalogue:
            segments = self._segments(catalogue)
            is_seen = {name: np.zeros(own.index.ntotal, bool) for name, own in segments.items()}
            total, fetched = sum(map(len, is_seen.values())), 0
            while fetched < total:
                fetched = min(max(depth, 16 * fetched), total)
                for product, name, row in _best_rows(segments, query, fetched):
                    if is_seen[name][row]:
                        continue
                    path, blob, first = catalogue.execute(owner, [name, row]).fetchone() or [0] * 3
                    if blob and row < first + len(boxes := _boxes(blob)):  # else it is unlisted
                        is_seen[name][first : first + len(boxes)] = True
                        vectors = segments[name].rows(first, len(boxes))
                        yield Candidate(product, os.fsdecode(path), boxes, vectors)


def _best_rows(
    segments: dict[str, Segment], query: np.ndarray, count: int
) -> Iterator[tuple[float, str, int]]:
    """Product, segment and row of the best ``count`` rows of all segments."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:  # FAISS gives one query one thread
        found = list(pool.map(lambda segment: segment.best_rows(query, count), segments.values()))
    products, rows = map(np.concatenate, zip(*found, strict=True))
    owners = np.repeat(np.arange(len(found)), [len(own) for own, _ in found])
    names = list(segments)
    for i in np.argsort(-products, kind="stable")[:count]:
        yield float(products[i]), names[owners[i]], int(rows[i])
