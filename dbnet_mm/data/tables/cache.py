"""Tables on disk: built on first use, and again when the source or the settings change."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from dbnet_mm.data.readers.finder import list_images
from dbnet_mm.data.readers.source import Source, resolve_source
from dbnet_mm.data.tables.build import build_table
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.utils.files import PathLike, atomic_folder, cache_root, remove_drafts

_VERSION = 3  # of the columns and of the rules that clean them


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:20]


def _stamps(files: Iterable[Path | os.DirEntry]) -> str:
    stamps = []
    for file in files:
        with suppress(FileNotFoundError):  # a broken link
            stat = file.stat()
            stamps.append((file.name, stat.st_size, stat.st_mtime_ns))
    return _hash(sorted(stamps))


def _table_stamp(table: PhraseTable, files: str) -> str:
    images = [_stamps(list_images(Path(folder))) for folder in table.info.image_folders]
    return _hash([files, images])


def _load_if_current(folder: Path, files: str) -> PhraseTable | None:
    try:
        table = PhraseTable.load(folder)
    except (OSError, ValueError, EOFError):
        return None
    return table if table.info.stamp == _table_stamp(table, files) else None


def _open(source: Source, spelling: bool, seed: int, with_images: bool) -> PhraseTable:
    settings = _VERSION, source.path, source.images, source.split_file
    slot = cache_root() / "tables" / _hash((settings, spelling, seed, with_images))
    slot.mkdir(parents=True, exist_ok=True)
    folder = slot / "table"
    with FileLock(slot / "lock"):
        # The change time catches an edit that keeps the size and the modification time.
        paths = source.files()
        files = _hash([_stamps(paths), [path.stat().st_ctime_ns for path in paths]])
        if table := _load_if_current(folder, files):
            return table
        remove_drafts(slot)
        shutil.rmtree(folder, ignore_errors=True)
        table, report = build_table(source, spelling, seed, with_images)
        table.info.stamp, table.info.folder = _table_stamp(table, files), str(folder)
        with atomic_folder(folder) as draft:
            table.save(draft)
            (draft / "report.txt").write_text(report.text() + "\n", "utf-8", "backslashreplace")
        return PhraseTable.load(folder)


def open_table(
    source: PathLike,
    images: PathLike | None = None,
    split_file: PathLike | None = None,
    spelling: bool = False,
    seed: int = 0,
    with_images: bool = True,
) -> PhraseTable:
    """The table of a folder or an annotation file. Safe to call from many processes at once."""
    return _open(resolve_source(source, images, split_file), spelling, seed, with_images)


def describe(table: PhraseTable) -> str:
    return f"{table.info.summary}\nFull report: {Path(table.info.folder) / 'report.txt'}"
