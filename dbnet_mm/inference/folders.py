"""Finding the images in a folder, and counting what is left out."""

import mimetypes
import os
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from dbnet_mm.utils.images import IMAGE_SUFFIXES, RAW_SUFFIXES, is_image
from dbnet_mm.utils.outputs import ANY_PICTURE, holds

DRAWING_SUFFIX = "_detections"  # of the pictures that `detect --out-dir` writes
# Reasons to skip that other modules count too.
RAW_FILES, FURTHER_PAGES, DRAWINGS = "camera raw files", "further TIFF pages", "earlier drawings"

# The thumbnails, bins and snapshots of Synology, QNAP, Windows, macOS archives and Linux.
_SYSTEM_FOLDERS = frozenset(
    "@eadir,#recycle,#snapshot,@recycle,@recently-snapshot,@__thumb,@sharebin,$recycle.bin,"
    "system volume information,__macosx,lost+found".split(",")
)


def drawing_name(photo: str | Path) -> str:
    stem = os.fsencode(Path(photo).stem)[:200].decode(errors="ignore")  # names are limited in bytes
    return f"{stem}{DRAWING_SUFFIX}.jpg"


def _raise(error: OSError) -> None:
    raise error


def is_excluded(path: Path, root: Path, patterns: Sequence[str]) -> bool:
    """A pattern matches a name or a path below ``root``. With a slash, also a path as typed."""
    for pattern in map(os.path.expanduser, patterns):
        forms = path.name, os.path.relpath(path, root)
        if any(fnmatch(form, os.path.normpath(pattern)) for form in forms):
            return True
        if os.sep in pattern and fnmatch(os.path.abspath(path), os.path.abspath(pattern)):
            return True
    return False


def _why_skip_folder(path: Path, root: Path, exclude: Sequence[str]) -> str | None:
    if path.name.startswith("."):
        return "hidden folders"
    if path.name.lower() in _SYSTEM_FOLDERS:
        return f"{path.name} folders"
    return "excluded folders" if is_excluded(path, root, exclude) else None


def _why_skip_file(path: Path, root: Path, exclude: Sequence[str]) -> str | None:
    suffix = path.suffix.lower()
    if path.name.startswith("."):
        return "hidden files"
    if is_excluded(path, root, exclude):
        return "excluded files"
    if suffix in RAW_SUFFIXES:
        return RAW_FILES
    if suffix in IMAGE_SUFFIXES:
        is_drawing = DRAWING_SUFFIX in path.stem and path.is_file() and holds(path, ANY_PICTURE)
        return DRAWINGS if is_drawing else None
    if suffix not in mimetypes.types_map and path.is_file() and is_image(path):
        return None
    return "files that are not images"


def images_in(
    folder: Path, exclude: Sequence[str] = (), skipped: Counter[str] | None = None
) -> list[Path]:
    """Every image below ``folder``, sorted. A folder that cannot be listed raises.

    What is left out is counted in ``skipped``, by reason.
    """
    skipped = Counter() if skipped is None else skipped
    found, visited = [], set()
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders.sort()
        for name in list(folders):
            if reason := _why_skip_folder(Path(parent, name), folder, exclude):
                skipped[reason] += 1
                folders.remove(name)
        for name in sorted(files):
            if reason := _why_skip_file(Path(parent, name), folder, exclude):
                skipped[reason] += 1
            else:
                found.append(Path(parent, name))
    return found


def describe_skipped(skipped: Counter[str]) -> str:
    """One sentence, or nothing."""
    counts = ", ".join(f"{reason} ({count:,})" for reason, count in (+skipped).most_common())
    return f"Skipped {counts}." if counts else ""
