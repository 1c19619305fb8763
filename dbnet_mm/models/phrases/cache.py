"""Encoding each distinct phrase once."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_CHUNK = 512  # phrases encoded at a time
_MAX_BYTES = 3 << 30  # holds the paper's 180,000 test phrases even in float32


class PhraseCache:
    """Remembers rows of tensors by phrase, and starts afresh when it would outgrow its bound."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._rows: dict[str, int] = {}
        self._columns: list[Tensor] = []

    def _reserve(self, count: int, like: Sequence[Tensor]) -> None:
        if self._columns and count <= len(self._columns[0]):
            return
        size = max(count, min(2 * len(self._rows), self._capacity(like)))
        grown = [column.new_empty(size, *column.shape[1:]) for column in like]
        for new, old in zip(grown, self._columns, strict=False):
            new[: len(self._rows)] = old[: len(self._rows)]
        self._columns = grown

    @staticmethod
    def _capacity(columns: Sequence[Tensor]) -> int:
        return _MAX_BYTES // sum(column[0].nbytes for column in columns)

    @torch.no_grad()
    def get(
        self, phrases: Sequence[str], encode: Callable[[Sequence[str]], Sequence[Tensor]]
    ) -> list[Tensor]:
        """What ``encode`` would return for ``phrases``, of which there is at least one."""
        new = [phrase for phrase in dict.fromkeys(phrases) if phrase not in self._rows]
        if new and self._rows and len(self._rows) + len(new) > self._capacity(self._columns):
            self.clear()
            return self.get(phrases, encode)
        new.sort(key=len)  # phrases of one length need no padding
        total = len(self._rows) + len(new)
        for start in range(0, len(new), _CHUNK):
            chunk, first = new[start : start + _CHUNK], len(self._rows)
            encoded = encode(chunk)
            self._reserve(total, encoded)
            for column, values in zip(self._columns, encoded, strict=True):
                column[first : first + len(chunk)] = values
            self._rows.update(zip(chunk, range(first, first + len(chunk)), strict=True))
        rows = torch.tensor([self._rows[phrase] for phrase in phrases])
        rows = rows.to(self._columns[0].device, non_blocking=True)
        return [column.index_select(0, rows) for column in self._columns]
