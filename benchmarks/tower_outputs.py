"""Keeping the pretrained towers' outputs on disk, so that a benchmark runs each tower only once.

Everything around the towers runs as in the product. A second trial then takes minutes, not an hour.
"""

import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dbnet_mm.models.pretrained import PretrainedTower, TextTower
from dbnet_mm.models.structures import ImageBatch


class TowerOutputs:
    """Float32 arrays by tower and input, in one file for each number format."""

    def __init__(self, folder: Path, precision: str = "auto") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"towers-{precision}.sqlite"
        self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
        self._database.execute("CREATE TABLE IF NOT EXISTS outputs (key PRIMARY KEY, width, data)")

    @staticmethod
    def key(tower: PretrainedTower, row: Tensor) -> bytes:
        """Of one image's pixels, or of one phrase's tokens."""
        name = f"{type(tower).__name__} {tower.pretrained}".encode()
        return hashlib.sha256(name + row.contiguous().numpy().tobytes()).digest()

    def put(self, keys: list[bytes], outputs: Tensor) -> None:
        rows = [
            (key, output.shape[-1], output.float().numpy().tobytes())
            for key, output in zip(keys, outputs, strict=True)
        ]
        with self._database:
            self._database.executemany("REPLACE INTO outputs VALUES (?, ?, ?)", rows)

    def _get(self, key: bytes) -> Tensor | None:
        row = self._database.execute(
            "SELECT width, data FROM outputs WHERE key = ?", [key]
        ).fetchone()
        return row and torch.tensor(np.frombuffer(row[1], np.float32)).view(-1, row[0]).squeeze(0)

    def _outputs(self, keys: list[bytes], compute: Callable[[list[int]], Tensor]) -> Tensor:
        if missing := [row for row, key in enumerate(keys) if self._get(key) is None]:
            self.put([keys[row] for row in missing], compute(missing))
        return torch.stack([self._get(key) for key in keys])

    def attach(self, model: nn.Module) -> None:
        """Put this between the towers of ``model``, which is on the CPU, and their callers."""
        for tower in model.modules():
            if isinstance(tower, TextTower):
                tower.embed = self._for_text(tower, tower.embed)
            elif isinstance(tower, PretrainedTower):
                tower.encode_patches = self._for_images(tower, tower.encode_patches)

    def _for_text(self, tower: TextTower, embed: Any) -> Callable[[Tensor], Tensor]:
        def remembered(tokens: Tensor) -> Tensor:
            keys = [self.key(tower, row) for row in tokens]
            return self._outputs(keys, lambda rows: embed(tokens[rows]))

        return remembered

    def _for_images(self, tower: PretrainedTower, encode: Any) -> Callable[[ImageBatch], Tensor]:
        def remembered(images: ImageBatch) -> Tensor:
            keys = [self.key(tower, row) for row in images.pixels]
            return self._outputs(keys, lambda rows: encode(images)[rows])

        return remembered
