"""Encoding each distinct phrase once."""

import threading
from collections.abc import Callable, Sequence
from itertools import islice

import torch
from torch import Tensor, nn

from dbnet_mm.ops.tensors import to_device
from dbnet_mm.utils.progress import progress

CHUNK = 512  # phrases encoded at a time
_MAX_BYTES = 3 << 30  # holds the paper's 180,000 test phrases even in float32

Encode = Callable[[Sequence[str]], tuple[Tensor, ...]]


class CopyableLock:
    """A lock that a model can hold and still be copied, as ``EMAHook`` does. A copy is unlocked."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple:
        return CopyableLock, ()


class PhraseCache(nn.Module):
    """Remembers a row of some tensors for each phrase. Threads may share it.

    It is a module so that it hears when its model's weights may have changed: it empties when
    weights are loaded, and at each call of ``train`` or ``eval``.

    Args:
        outlasts_training: keep the rows through training, since they come from frozen weights.
        max_bytes: it starts afresh when it would outgrow this, unless one call needs more.
    """

    def __init__(self, outlasts_training: bool = False, max_bytes: int = _MAX_BYTES) -> None:
        super().__init__()
        self.outlasts_training, self.max_bytes = outlasts_training, max_bytes
        self._lock = CopyableLock()
        self._rows: dict[str, int] = {}
        self._columns: list[Tensor] = []
        self._device: torch.device | None = None
        self._pack: Callable = tuple
        self.register_load_state_dict_pre_hook(PhraseCache.clear)

    def clear(self, *_hook_arguments: object) -> None:
        with self._lock:
            self._rows, self._columns = {}, []

    def train(self, mode: bool = True) -> "PhraseCache":
        if not self.outlasts_training:
            self.clear()
        return super().train(mode)

    def _capacity(self, columns: Sequence[Tensor]) -> int:
        return self.max_bytes // sum(column[0].nbytes for column in columns)

    def _reserve(self, count: int, like: Sequence[Tensor]) -> None:
        """Make room for ``count`` rows. Growing by doubling keeps the copying cheap."""
        if self._columns and count <= len(self._columns[0]):
            return
        used = len(self._rows)
        size = max(count, min(2 * used, self._capacity(like)))
        grown = [column.new_empty(size, *column.shape[1:]) for column in like]
        for new, old in zip(grown, self._columns, strict=False):
            new[:used] = old[:used]
        self._columns = grown

    def _add(self, phrases: list[str], encode: Encode, step: int) -> None:
        phrases.sort(key=len)  # phrases of one length need no padding
        total = len(self._rows) + len(phrases)
        waiting = iter(progress(phrases, "Encoding phrases") if len(phrases) > step else phrases)
        while chunk := list(islice(waiting, step)):
            encoded = encode(chunk)
            self._pack = getattr(type(encoded), "_make", tuple)
            self._reserve(total, encoded)
            first = len(self._rows)
            for column, values in zip(self._columns, encoded, strict=True):
                column[first : first + len(chunk)] = values
            self._rows.update(zip(chunk, range(first, first + len(chunk)), strict=True))

    @torch.no_grad()
    def get(
        self, phrases: Sequence[str], encode: Encode, device: torch.device, step: int = CHUNK
    ) -> tuple:
        """What ``encode`` would return for ``phrases``, of which there is at least one.

        ``encode`` gives a tuple or a NamedTuple of tensors on ``device``, with one row a phrase.
        It is given ``step`` phrases at a time.
        """
        with self._lock:
            if device != self._device:
                self.clear()
                self._device = device
            distinct = list(dict.fromkeys(phrases))
            new = [phrase for phrase in distinct if phrase not in self._rows]
            if new and self._rows and len(self._rows) + len(new) > self._capacity(self._columns):
                self.clear()
                new = distinct
            self._add(new, encode, step)
            rows = to_device(torch.tensor([self._rows[phrase] for phrase in phrases]), device)
            return self._pack(column.index_select(0, rows) for column in self._columns)
