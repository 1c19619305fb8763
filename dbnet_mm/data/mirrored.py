"""Mirror images as training photos of their own, so that each is encoded once like any other."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmdet.registry import DATASETS

from dbnet_mm.data.dataset import VisualGenomePhraseDataset
from dbnet_mm.data.transforms import SIDED_WORDS
from dbnet_mm.text.normalize import words_of
from dbnet_mm.utils.errors import InputError

# The coordinate that each mirror reverses, and the words that it would make untrue.
_MIRRORS = {
    "horizontal": (0, SIDED_WORDS),
    "vertical": (1, {"up", "down", "top", "bottom", "upper", "lower", "above", "below", "under"}),
}
_ITSELF = -1


@DATASETS.register_module()
class MirroredPhraseDataset(VisualGenomePhraseDataset):
    """The training photos, and then their mirror images.

    Args:
        mirrors: 'horizontal', 'vertical' or both. A photo is not mirrored in a direction that one
            of its phrases names, as "left hand" does.
        settings: those of ``VisualGenomePhraseDataset``.
    """

    def __init__(self, mirrors: Sequence[str] = ("horizontal",), **settings: Any) -> None:
        if not set(mirrors) <= set(_MIRRORS):
            raise InputError(f"mirrors takes a list of {' and '.join(_MIRRORS)}, not {mirrors!r}.")
        if settings.get("test_mode") or settings.get("proposals"):
            raise InputError("Mirror images are only for training, and without proposals.")
        self.mirrors = mirrors
        super().__init__(**settings)

    def full_init(self) -> None:
        if self._ready:
            return
        super().full_init()
        table, photos = self.table, self.images
        rows, owners = table.object_rows(photos)
        parts, axes = [photos], [_ITSELF]
        for axis, words in map(_MIRRORS.__getitem__, self.mirrors):
            is_sided = np.array([not words.isdisjoint(words_of(p)) for p in table.phrases])
            parts.append(np.delete(photos, owners[is_sided[table.region_phrases[rows]]]))
            axes.append(axis)
        self.images, self._axes = np.concatenate(parts), np.repeat(axes, list(map(len, parts)))

    def as_test_set(self, most: int) -> VisualGenomePhraseDataset:
        plain = copy.copy(self)
        plain.images = self.images[self._axes == _ITSELF]  # the first ones
        return VisualGenomePhraseDataset.as_test_set(plain, most)

    def load_image(self, index: int) -> np.ndarray:
        image, axis = super().load_image(index), self._axes[index]
        return image if axis == _ITSELF else np.flip(image, 1 - axis).copy()

    def annotations(self, index: int, shape: tuple[int, int]) -> dict[str, Any]:
        results, axis = super().annotations(index, shape), self._axes[index]
        if axis != _ITSELF:
            boxes = results["gt_bboxes"]
            boxes[:, [axis, axis + 2]] = shape[1 - axis] - boxes[:, [axis + 2, axis]]
        return results
