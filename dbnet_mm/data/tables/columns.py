"""Variable-length rows in flat arrays, which processes share without copying."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np


def offsets_of(lengths: Iterable[int] | np.ndarray) -> np.ndarray:
    """Where each row starts, followed by the total length."""
    if not isinstance(lengths, np.ndarray):
        lengths = np.fromiter(lengths, np.int64)
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """``arange(start, start + length)`` for each row, joined."""
    return np.repeat(starts - offsets_of(lengths)[:-1], lengths) + np.arange(lengths.sum())


@dataclass(frozen=True)
class Ragged:
    """Row i is ``values[offsets[i]:offsets[i + 1]]``."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def grouped(cls, rows: np.ndarray, values: np.ndarray, count: int) -> "Ragged":
        """Collect ``values`` into ``count`` rows, keeping their order within each."""
        order = np.argsort(rows, kind="stable")
        return cls(values[order], offsets_of(np.bincount(rows, minlength=count)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]


@dataclass(frozen=True)
class Strings:
    """A list of strings as UTF-8 bytes."""

    rows: Ragged

    @classmethod
    def of(cls, strings: Iterable[str]) -> "Strings":
        encoded = [string.encode(errors="surrogateescape") for string in strings]
        values = np.frombuffer(b"".join(encoded), np.uint8)
        return cls(Ragged(values, offsets_of(map(len, encoded))))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> str:
        return self.rows[row].tobytes().decode(errors="surrogateescape")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def take(self, rows: np.ndarray) -> list[str]:
        data = self.rows.values.data
        starts, ends = self.rows.offsets[rows].tolist(), self.rows.offsets[rows + 1].tolist()
        return [
            str(data[a:b], "utf-8", "surrogateescape") for a, b in zip(starts, ends, strict=True)
        ]
