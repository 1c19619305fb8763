"""Each image's encoded regions in a temporary file, for training with a frozen region pathway."""

import os
import tempfile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class _Entry(NamedTuple):
    offset: int  # of its features in the file
    shape: tuple[int, int]  # the image's height and width
    boxes: np.ndarray  # (R, 4); R may differ between images


class RegionStore:
    """Boxes in memory, and features of ``channels`` as float16 on disk. Forked workers share it."""

    def __init__(self, channels: int, folder: str) -> None:
        self.channels = channels
        self.errors: dict[int, str] = {}  # why an image could not be encoded
        self._entries: dict[int, _Entry] = {}
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def put(self, index: int, shape: tuple[int, int], boxes: Tensor, features: Tensor) -> None:
        self._entries[index] = _Entry(self._file.tell(), shape, boxes.cpu().numpy())
        self._file.write(features.half().cpu().numpy().tobytes())
        self._file.flush()

    def put_error(self, index: int, error: str) -> None:
        """One empty region stands in for the image, so that its batch still needs no encoding."""
        self.errors[index] = error
        self.put(index, (1, 1), torch.zeros(1, 4), torch.zeros(1, self.channels))

    def get(self, index: int) -> tuple[tuple[int, int], Tensor, Tensor]:
        """The image's height and width, its boxes (R, 4) and their features (R, channels)."""
        offset, shape, boxes = self._entries[index]
        content = os.pread(self._file.fileno(), len(boxes) * self.channels * 2, offset)
        features = np.frombuffer(content, np.float16).reshape(len(boxes), self.channels)
        return shape, torch.tensor(boxes), torch.tensor(features)
