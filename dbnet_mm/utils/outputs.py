"""The one rule for what a command may write over.

A command replaces a file only if it is empty, or is an earlier output of the same kind, and is
not an input of this run. The kind is told from the content, so photos, annotations, configs,
indexes and models are safe wherever they lie and whatever they are called.

Where the user named the file, anything else is refused (:func:`check_output`). Where the command
chooses the name, it takes the next free one (:func:`free_name`).
"""

import hashlib
import os
import re
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import NamedTuple

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike

PICTURE_MARK = "Drawn by dbnet-mm"
_SAMPLE_BYTES = 1 << 20


class Kind(NamedTuple):
    """A kind of output, and how to recognize it."""

    name: str  # as it reads after "does not hold"
    signature: bytes  # a regular expression, searched for in the file's first and last bytes


_STRING = rb'"(?:[^"\\]|\\.)*"'
DETECTIONS = Kind(
    "detections", rb'\A\{"image": %s, "width": \d+, "height": \d+, "detections": \[' % _STRING
)
HITS = Kind("search results", rb'\A\{"image": %s, "box": \[[^]]*\], "score": ' % _STRING)
FIGURES = Kind("figures", rb'(?s)\A\{\s*"(?:localization|detection|coco)": .*"query_sets": ')
PREDICTIONS = Kind("pickled predictions", rb"(?s)\A\x80.*pred_instances")
ANY_PICTURE = Kind("a picture", re.escape(PICTURE_MARK).encode())


def picture_mark(photo: PathLike | None = None) -> str:
    """The text in a picture's metadata. A hash stands for the photo, so that no path leaks."""
    subject = hashlib.sha256(os.fsencode(os.path.realpath(photo) if photo else "")).hexdigest()
    return f"{PICTURE_MARK} {subject[:16]}"


def picture_kind(photo: PathLike | None = None) -> Kind:
    """Drawings of ``photo`` alone; with no photo, sheets and plots."""
    return Kind("such a picture", re.escape(picture_mark(photo)).encode())


def holds(path: PathLike, kind: Kind) -> bool:
    """Whether the file at ``path`` is an output of this kind."""
    with open(path, "rb") as file:
        sample = file.read(_SAMPLE_BYTES)
        file.seek(max(file.seek(0, os.SEEK_END) - _SAMPLE_BYTES, len(sample)))
        sample += file.read()
    return re.search(kind.signature, sample) is not None


def _objection(path: PathLike, kind: Kind, inputs: Iterable[PathLike]) -> str | None:
    if os.path.isdir(path):
        return "is a folder"
    if not os.path.isfile(path):  # new, or a pipe or a terminal
        return None
    if any(os.path.exists(other) and os.path.samefile(path, other) for other in inputs):
        return "is an input of this command"
    if os.path.getsize(path) and not holds(path, kind):
        return f"exists and does not hold {kind.name} from an earlier run, so it stays"
    return None


def check_output(output: PathLike, kind: Kind, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse, before any long work, a file that cannot or must not be written."""
    if objection := _objection(output, kind, inputs):
        raise InputError(f"{output} {objection}. Name another file to write.")
    if not os.path.exists(output):
        check_output_folder(Path(output).parent, shown_as=output)


def check_output_folder(folder: PathLike, shown_as: PathLike | None = None) -> None:
    """Refuse, before any long work, a folder that cannot be made or written to."""
    folder = Path(folder)
    nearest = next(filter(Path.exists, [folder.absolute(), *folder.absolute().parents]))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"{shown_as or folder} cannot be written: {nearest} is not a writable folder."
        )


def free_name(path: PathLike, kind: Kind, inputs: Iterable[PathLike] = ()) -> Path:
    """The first of ``path``, ``NAME_2.SUFFIX``, ``NAME_3.SUFFIX`` ... that may be written."""
    path, inputs = Path(path), list(inputs)
    names = (path if n == 1 else path.with_stem(f"{path.stem}_{n}") for n in count(1))
    return next(name for name in names if not _objection(name, kind, inputs))


def is_stdout(output: PathLike | None) -> bool:
    """Whether an output takes the place of the printed results."""
    return output is not None and Path(output) == Path("/dev/stdout")


def require_new_folder(folder: Path) -> None:
    """For an output that is a whole folder, such as a model: it never replaces anything."""
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Name a new folder, or remove that one.")
