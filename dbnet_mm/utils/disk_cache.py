"""What a model has encoded, on disk, so that the next process need not encode it again.

People's phrases and photos are private. The file is in the user's own cache, only they can read it,
and its keys are hashes. It is only ever a cache: if it cannot be used, it is not.
"""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import cache_root

_WAIT_SECONDS = 2  # for another process that is writing
_SCHEMA = """
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB);
    CREATE TABLE IF NOT EXISTS uses (key BLOB PRIMARY KEY, time REAL, size INTEGER);
"""
_DROP_OLDEST = """
    DELETE FROM uses WHERE key IN (
        SELECT key FROM (SELECT key, SUM(size) OVER (ORDER BY time DESC, key) AS total FROM uses)
        WHERE total > ?
    )
"""


def _limit_in_bytes(variable: str, default_mb: int) -> int:
    text = os.environ.get(variable) or str(default_mb)
    if not text.isdecimal():
        raise InputError(f"{variable} must be a whole number of megabytes, not {text!r}.")
    return int(text) * 1_000_000


class DiskCache:
    """Bytes by name. Processes may share it; what was used longest ago goes first.

    Args:
        folder: its place in the user's cache.
        model_key: differs between any two models that could encode something differently.
        variable, default_mb: the environment variable that limits its size, and the default.
    """

    def __init__(self, folder: str, model_key: str, variable: str, default_mb: int) -> None:
        self.model_key = model_key
        self.path = cache_root() / folder / "vectors.sqlite"
        self.max_bytes = _limit_in_bytes(variable, default_mb)

    def _key(self, name: str) -> bytes:
        return hashlib.sha256(f"{self.model_key}\0{name}".encode(errors="surrogatepass")).digest()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, _WAIT_SECONDS)) as database, database:
                database.executescript(_SCHEMA)
                yield database
        except sqlite3.DatabaseError as error:
            if type(error) is sqlite3.DatabaseError:  # damaged, rather than busy or read-only
                self.path.unlink()
            raise

    def read_bytes(self, names: Sequence[str]) -> dict[str, bytes]:
        """The values of those names that it has."""
        found: dict[str, bytes] = {}
        if not self.max_bytes:
            return found
        with suppress(OSError, sqlite3.Error), self._transaction() as database:
            for name in names:
                query = "SELECT vector FROM vectors WHERE key = ?"
                if row := database.execute(query, [self._key(name)]).fetchone():
                    found[name] = row[0]
            uses = [(time.time(), self._key(name)) for name in found]
            database.executemany("UPDATE uses SET time = ? WHERE key = ?", uses)
        return found

    def write_bytes(self, values: dict[str, bytes]) -> None:
        if not self.max_bytes:
            return
        rows = [(self._key(name), value) for name, value in values.items()]
        with suppress(OSError, sqlite3.Error), self._transaction() as database:
            database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)
            uses = [(key, time.time(), len(vector)) for key, vector in rows]
            database.executemany("REPLACE INTO uses VALUES (?, ?, ?)", uses)
            if database.execute("SELECT TOTAL(size) FROM uses").fetchone()[0] > self.max_bytes:
                database.execute(_DROP_OLDEST, [0.9 * self.max_bytes])  # so that this is rare
                database.execute("DELETE FROM vectors WHERE key NOT IN (SELECT key FROM uses)")
