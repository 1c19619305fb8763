"""Each image's encoded regions in a temporary file, for training with a frozen region pathway."""

import copy
import tempfile
from collections.abc import Iterable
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

    def __init__(self, channels: int, folder: str, has_annotated: bool = False) -> None:
        self.channels = channels
        self.has_annotated = has_annotated  # the annotated boxes are among the regions
        self.errors: dict[int, str] = {}  # why an image could not be encoded
        self._entries: dict[int, _Entry] = {}
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._size = 0

    def put(self, index: int, shape: tuple[int, int], boxes: Tensor, features: Tensor) -> None:
        self._entries[index] = _Entry(self._size, shape, boxes.cpu().numpy())
        self._file.seek(self._size)
        self._size += self._file.write(features.half().cpu().numpy().tobytes())
        self._file.flush()

    def put_error(self, index: int, error: str) -> None:
        """One empty region stands in for the image, so that its batch still needs no encoding."""
        self.errors[index] = error
        self.put(index, (1, 1), torch.zeros(1, 4), torch.zeros(1, self.channels))

    def get(self, index: int) -> tuple[tuple[int, int], Tensor, Tensor]:
        """The image's height and width, its boxes (R, 4) and their features (R, channels)."""
        offset, shape, boxes = self._entries[index]
        features = np.zeros((len(boxes), self.channels), np.float16)
        if len(boxes):  # mapped, since workers share the file's position
            features[:] = np.memmap(self._file, np.float16, "r", offset, features.shape)
        return shape, torch.tensor(boxes), torch.from_numpy(features)

    def take(self, indices: Iterable[int]) -> "RegionStore":
        """A view of some images, numbered from 0 again."""
        view, places = copy.copy(self), dict(enumerate(indices))
        view._entries = {new: self._entries[old] for new, old in places.items()}
        view.errors = {new: self.errors[old] for new, old in places.items() if old in self.errors}
        return view
