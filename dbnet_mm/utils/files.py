"""Reading JSON and text with errors that name the place, and writing atomically."""

import codecs
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import msgspec
from filelock import FileLock, Timeout

from dbnet_mm.utils.errors import InputError

PathLike = str | os.PathLike[str]


def read_bytes(path: Path) -> bytes:
    """A UTF-8 file's content, without its byte-order mark."""
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)


def read_lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.")
    return text.split("\n")


def decode_json(data: bytes | str, schema: Any, place: str) -> Any:
    """Parse and validate. Numbers may be written as strings; unknown keys are allowed."""
    try:
        return msgspec.json.decode(data, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{place}: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        offset = re.search(r"\(byte (\d+)\)", str(error))
        if offset and isinstance(data, bytes):
            line = data.count(b"\n", 0, int(offset[1])) + 1
            place = f"{place}, line {line}"
        raise InputError(f"{place}: not valid JSON in UTF-8 ({error})") from None


def read_json(path: Path, schema: Any = Any) -> Any:
    return decode_json(read_bytes(path), schema, str(path))


def write_json(path: PathLike, value: object, indent: int | None = 2) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def _draft_of(target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last because image writers choose their format by it.
    return target.with_name(f".draft-{uuid.uuid4().hex[:12]}{target.suffix}")


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _named_as(target: Path) -> Iterator[None]:
    """Make a failed write name the file that the user asked for, not its draft."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or ".draft-" in str(error.filename)):
            raise OSError(error.errno, error.strerror, str(target)) from error
        raise


@contextmanager
def atomic_file(path: PathLike) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of ``path`` only if the block succeeds."""
    target = Path(path)
    if target.is_char_device() or target.is_fifo():
        yield target  # /dev/stdout and the like must not be replaced
        return
    target = target.resolve()
    draft = _draft_of(target)
    with _named_as(target):
        try:
            yield draft
            _sync(draft)
            draft.replace(target)
        finally:
            if draft.exists():
                draft.unlink()


@contextmanager
def atomic_text(path: PathLike) -> Iterator[TextIO]:
    """Like :func:`atomic_file`, but yields the draft opened for UTF-8 text."""
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8") as file:
        yield file


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """Like :func:`atomic_file`, for a folder that is replaced as a whole."""
    target = Path(path).resolve()
    draft = _draft_of(target)
    retired = target.with_name(f".retired-{target.name}")
    with _named_as(target):
        try:
            draft.mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                _sync(file)
            if target.exists():
                shutil.rmtree(retired, ignore_errors=True)
                target.rename(retired)
            draft.rename(target)
        finally:
            restore_folder(target)
            shutil.rmtree(draft, ignore_errors=True)
            shutil.rmtree(retired, ignore_errors=True)


def restore_folder(target: Path) -> None:
    """Undo an :func:`atomic_folder` that was killed between its two renames."""
    retired = target.with_name(f".retired-{target.name}")
    if retired.exists() and not target.exists():
        retired.rename(target)


def remove_drafts(folder: Path) -> None:
    """Delete what killed writers left behind. No writer may be at work in ``folder``."""
    for draft in folder.glob(".draft-*"):
        if draft.is_dir():
            shutil.rmtree(draft)
        else:
            draft.unlink()


@contextmanager
def sole_use_of(folder: Path, holder: bool = True) -> Iterator[None]:
    """Keep other runs from writing to ``folder``. Of one run's ranks, only one is the holder."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        if holder:
            lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait, or name another.") from None
    try:
        yield
    finally:
        lock.release()


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dbnet_mm"
    return Path(os.environ.get("DBNET_MM_CACHE") or default).expanduser()
