"""A switch that each thread sets for itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class ThreadFlag(threading.local):
    """Off in every thread, except inside that thread's own :meth:`on`."""

    is_on = False

    @contextmanager
    def on(self) -> Iterator[None]:
        before, self.is_on = self.is_on, True
        try:
            yield
        finally:
            self.is_on = before
