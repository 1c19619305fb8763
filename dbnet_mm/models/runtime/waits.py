"""Counting the times that the host waits for a GPU. After each, the GPU has no work queued."""

import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

_PACKAGE = Path(__file__).parents[2]
_CUDA_WARNING = "called a synchronizing CUDA operation"
_LOGS: list[list[str]] = []


def note_wait(cause: str) -> None:
    """Add a wait to the open logs, with the line of this package that led to it."""
    if not _LOGS:
        return
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if path.is_relative_to(_PACKAGE) and path.stem not in ("waits", "simulated", "tensors"):
            cause += f" at {path.relative_to(_PACKAGE)}:{line}"
            break
    for log in _LOGS:
        log.append(cause)


@contextmanager
def _cuda_reporting() -> Iterator[None]:
    """Turn torch's own warnings of a wait into notes."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note_or_show(message: Any, *details: Any) -> None:
            if _CUDA_WARNING in str(message):
                note_wait("a wait")
            else:
                show(message, *details)

        warnings.showwarning = note_or_show  # type: ignore[assignment]
        warnings.filterwarnings("always", _CUDA_WARNING)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")


@contextmanager
def host_waits(device: torch.device) -> Iterator[list[str]]:
    """Gives a list that gains a line for each wait, on a CUDA device or the simulated one."""
    log: list[str] = []
    _LOGS.append(log)
    try:
        with _cuda_reporting() if device.type == "cuda" else nullcontext():
            yield log
    finally:
        _LOGS.pop()
