"""Decoding images ahead of the model, in bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dbnet_mm.utils.images import ImageError

Key = TypeVar("Key")
Value = TypeVar("Value")

_THREADS = 8


def prefetch(
    load: Callable[[Key], Value], keys: Iterable[Key], ahead: int = 2
) -> Iterator[Value | ImageError]:
    """``load`` of each key, in order, or the :class:`ImageError` that it raised."""

    def attempt(key: Key) -> Value | ImageError:
        try:
            return load(key)
        except ImageError as error:
            return ImageError(error.name, error.cause)  # without the traceback, which holds pixels

    pool = ThreadPoolExecutor(min(ahead, _THREADS))
    try:
        pending: deque[Future] = deque()
        for key in keys:
            pending.append(pool.submit(attempt, key))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
