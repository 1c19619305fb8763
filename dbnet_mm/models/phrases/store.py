"""Encoded phrases on disk, so that the next process need not open a text tower for them.

What people look for is private. The file is in the user's own cache, only they can read it, and it
holds hashes in place of the phrases. It is only ever a cache: if it cannot be used, it is not.
"""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress

import numpy as np

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import cache_root

LIMIT_VARIABLE = "DBNET_MM_PHRASE_CACHE_MB"
_DEFAULT_MB = 256  # about 45,000 phrases of the default model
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


def _limit_in_bytes() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_MB)
    if not text.isdecimal():
        raise InputError(f"{LIMIT_VARIABLE} must be a whole number of megabytes, not {text!r}.")
    return int(text) * 1_000_000


class PhraseStore:
    """Float32 vectors by phrase. Processes may share it; what was used longest ago goes first.

    Args:
        model_key: differs between any two models that could encode a phrase differently.
    """

    def __init__(self, model_key: str) -> None:
        self.model_key = model_key
        self.path = cache_root() / "phrases" / "vectors.sqlite"
        self.max_bytes = _limit_in_bytes()

    def _key(self, phrase: str) -> bytes:
        return hashlib.sha256(f"{self.model_key}\0{phrase}".encode(errors="surrogatepass")).digest()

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

    def read(self, phrases: Sequence[str]) -> dict[str, np.ndarray]:
        """The vectors of those phrases that it has."""
        found: dict[str, np.ndarray] = {}
        if not self.max_bytes:
            return found
        with suppress(OSError, sqlite3.Error), self._transaction() as database:
            for phrase in phrases:
                query = "SELECT vector FROM vectors WHERE key = ?"
                if row := database.execute(query, [self._key(phrase)]).fetchone():
                    found[phrase] = np.frombuffer(row[0], np.float32)
            uses = [(time.time(), self._key(phrase)) for phrase in found]
            database.executemany("UPDATE uses SET time = ? WHERE key = ?", uses)
        return found

    def write(self, vectors: dict[str, np.ndarray]) -> None:
        if not self.max_bytes:
            return
        rows = [
            (self._key(p), vector.astype(np.float32).tobytes()) for p, vector in vectors.items()
        ]
        with suppress(OSError, sqlite3.Error), self._transaction() as database:
            database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)
            uses = [(key, time.time(), len(vector)) for key, vector in rows]
            database.executemany("REPLACE INTO uses VALUES (?, ?, ?)", uses)
            if database.execute("SELECT TOTAL(size) FROM uses").fetchone()[0] > self.max_bytes:
                database.execute(_DROP_OLDEST, [0.9 * self.max_bytes])  # so that this is rare
                database.execute("DELETE FROM vectors WHERE key NOT IN (SELECT key FROM uses)")
