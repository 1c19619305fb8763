"""Each image's encoded regions in a temporary file, for training with a frozen region pathway."""

import tempfile

import numpy as np
import torch
from torch import Tensor


class RegionStore:
    """Holds ``count`` images with the same number of regions. Forked workers share it."""

    def __init__(self, count: int, regions: int, channels: int, folder: str) -> None:
        self.shapes = np.zeros((count, 2), np.int64)  # height and width; zero where not stored
        self._boxes = np.zeros((count, regions, 4), np.float32)
        self._shape = regions, channels
        self._bytes = regions * channels * 2
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115

    def put(self, index: int, shape: tuple[int, int], boxes: Tensor, features: Tensor) -> None:
        self.shapes[index], self._boxes[index] = shape, boxes.cpu().numpy()
        self._file.seek(index * self._bytes)
        self._file.write(features.half().cpu().numpy().tobytes())

    def get(self, index: int) -> tuple[Tensor, Tensor]:
        features = np.memmap(self._file, np.float16, "r", index * self._bytes, self._shape)
        return torch.tensor(self._boxes[index]), torch.from_numpy(np.array(features))
