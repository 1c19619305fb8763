"""Region features in FAISS files, as float16 or as 8-bit integers.

For 8 bits, features and queries are first turned by one fixed rotation. That leaves every dot
product as it was, and evens out the channels, so that one step size suits them all.

Shapes: N regions, D channels of the model, P channels as stored.
"""

import hashlib
import math
import os
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
import torch  # noqa: F401  (on macOS it crashes if FAISS is loaded first)

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import atomic_file

if sys.platform == "darwin":
    # There torch and FAISS each bring an OpenMP runtime, and the second one to start aborts.
    # The two can share a process if FAISS's never starts a thread; see _stay_on_this_thread.
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")

import faiss

_LANES = 16  # FAISS vectorizes only widths that are multiples of this
_LEVELS = 127
_STEPS_PER_OCTAVE = 4


def _stay_on_this_thread() -> None:
    """Segments are searched in threads of our own, so FAISS needs none. It is set per thread."""
    if sys.platform == "darwin":
        faiss.omp_set_num_threads(1)


@dataclass(frozen=True)
class Encoding:
    """How an index stores the features of its model."""

    name: str  # 'float16' or 'int8'
    channels: int

    @property
    def width(self) -> int:
        return -(-self.channels // _LANES) * _LANES

    @property
    def row_bytes(self) -> int:
        return self.width * np.dtype(self.name).itemsize

    @cached_property
    def _signs(self) -> np.ndarray:
        """Without them, the cosine transform would gather a common offset into one channel."""
        noise = np.frombuffer(hashlib.shake_128(b"dbnet_mm").digest(self.width), np.uint8)
        return np.where(noise & 1, 1, -1).astype(np.float32)

    def to_stored(self, vectors: np.ndarray) -> np.ndarray:
        """(N, D) features or weights, as (N, P) float32."""
        padded = np.pad(vectors.astype(np.float32), [(0, 0), (0, self.width - self.channels)])
        return scipy.fft.dct(padded * self._signs, norm="ortho") if self.name == "int8" else padded

    def from_stored(self, vectors: np.ndarray) -> np.ndarray:
        if self.name == "int8":
            vectors = scipy.fft.idct(vectors, norm="ortho") * self._signs
        return vectors[:, : self.channels]

    def rung_for(self, vectors: np.ndarray) -> int | None:
        """The least step that reaches all of (N, P), on a ladder of steps; None for float16.

        Segments on the same rung can be joined without rounding again.
        """
        if self.name != "int8":
            return None
        step = float(np.abs(vectors).max(initial=1e-6)) / _LEVELS
        return math.ceil(_STEPS_PER_OCTAVE * math.log2(step))


def _step(rung: int) -> float:
    return 2 ** (rung / _STEPS_PER_OCTAVE)


class Segment(NamedTuple):
    """The rows of one file. They are mapped into memory, not read."""

    index: Any  # FAISS's
    rung: int | None

    @classmethod
    def read(cls, path: Path, rung: int | None) -> "Segment":
        try:
            return cls(faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC), rung)
        except RuntimeError:
            raise InputError(
                f"{path} is missing or damaged. Build the index again in a new folder."
            ) from None

    def rows(self, first: int, count: int) -> np.ndarray:
        """(count, P) float32."""
        _stay_on_this_thread()
        values = self.index.reconstruct_n(first, count)
        return values if self.rung is None else values * np.float32(_step(self.rung))

    def best_rows(self, query: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The largest products with ``query`` (P,), and their rows. Every row is scanned."""
        _stay_on_this_thread()
        unit = 1.0
        if self.rung is not None:  # integers on both sides make the scan twice as fast
            query_step = float(np.abs(query).max(initial=1e-12)) / _LEVELS
            query, unit = np.round(query / query_step), query_step * _step(self.rung)
        products, rows = self.index.search(query[None], min(count, self.index.ntotal))
        return products[0] * unit, rows[0]


def write_segment(path: Path, vectors: np.ndarray, rung: int | None) -> None:
    """Store (N, P) vectors, rounded to the step of ``rung``."""
    _stay_on_this_thread()
    kind = "SQfp16" if rung is None else "SQ8_direct_signed"
    index = faiss.index_factory(vectors.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    index.add(vectors if rung is None else np.round(vectors / np.float32(_step(rung))))
    with atomic_file(path) as draft:
        draft.write_bytes(faiss.serialize_index(index).data)
