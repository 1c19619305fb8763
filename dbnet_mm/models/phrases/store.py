"""Encoded phrases on disk, so that the next process need not open a text tower for them."""

from collections.abc import Sequence

import numpy as np

from dbnet_mm.utils.disk_cache import DiskCache

LIMIT_VARIABLE = "DBNET_MM_PHRASE_CACHE_MB"
_DEFAULT_MB = 256  # about 45,000 phrases of the default model


class PhraseStore(DiskCache):
    """Float32 vectors by phrase, for the model that ``model_key`` identifies."""

    def __init__(self, model_key: str) -> None:
        super().__init__("phrases", model_key, LIMIT_VARIABLE, _DEFAULT_MB)

    def read(self, phrases: Sequence[str]) -> dict[str, np.ndarray]:
        """The vectors of those phrases that it has."""
        return {p: np.frombuffer(data, np.float32) for p, data in self.read_bytes(phrases).items()}

    def write(self, vectors: dict[str, np.ndarray]) -> None:
        self.write_bytes({p: vector.astype(np.float32).tobytes() for p, vector in vectors.items()})
