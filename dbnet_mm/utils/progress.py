"""Terminal output: one progress bar style, and users' text made safe to print."""

import os
import sys
from collections.abc import Iterable
from typing import TextIO, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], title: str, total: int | None = None) -> Iterable[T]:
    """Show a bar on rank 0 once the work has taken a second; rarely, where it goes to a log."""
    interval = 0.2 if sys.stderr.isatty() else 10
    quiet = os.environ.get("RANK", "0") != "0" or total == 1
    return tqdm(items, title, total, leave=False, delay=1, mininterval=interval, disable=quiet)


def say(text: str, file: TextIO | None = None) -> None:
    """Print while a bar may be showing."""
    (tqdm.write if sys.stderr.isatty() else print)(text, file=file)


def printable(text: str) -> str:
    """Escape control characters, which a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
