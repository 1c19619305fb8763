"""Step 1 for decoded photos: whole or in tiles, with boxes in each photo's full-size pixels."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
import torch
from torch import Tensor

from dbnet_mm.inference import inputs, tiling
from dbnet_mm.inference.inputs import Source
from dbnet_mm.models import DBNetDetector
from dbnet_mm.models.phrases.cache import CopyableLock
from dbnet_mm.models.runtime.jpeg import read_jpeg_on
from dbnet_mm.models.structures import Regions
from dbnet_mm.ops.boxes import clip_boxes, pad_boxes
from dbnet_mm.ops.tensors import to_device, upload_like
from dbnet_mm.utils.images import Photo

_LEAST_DECODED_SIDE = 1500  # of a tile: about twice what the networks read


class PhotoEncoder:
    """Encodes photos with ``model``, ``batch_size`` tiles at a time. Threads may share one."""

    def __init__(self, model: DBNetDetector, batch_size: int) -> None:
        self.model, self.batch_size = model, batch_size
        self.lock = CopyableLock()  # one batch already takes every core
        self.decodes_on_device = False

    @staticmethod
    def least_side(tiles: int | None) -> int:
        """How finely a large JPEG must be decoded for the model to see all that it can."""
        return _LEAST_DECODED_SIDE * (tiles or 1)

    def decode(self, source: Source, tiles: int | None) -> Photo:
        return inputs.decode(source, self.least_side(tiles))

    def load(self, source: Source, tiles: int | None) -> Photo:
        """:meth:`decode` for the model's eyes only: the pixels may be on its GPU."""
        is_whole = (tiles or 1) == 1  # tiles are cut on the CPU
        if self.decodes_on_device and is_whole and isinstance(source, str | bytes | PathLike):
            photo = read_jpeg_on(self.model.device, source, self.least_side(tiles))
            return photo or self.decode(source, tiles)
        return self.decode(source, tiles)

    def _encode_crops(self, crops: list[np.ndarray], boxes: list[Tensor] | None) -> Regions:
        tensors = [torch.as_tensor(crop).permute(2, 0, 1) for crop in crops]
        with self.lock:
            return self.model.encode_regions(tensors, boxes)

    def _encode_in_tiles(
        self, pixels: np.ndarray, tiles: int | None, boxes: Tensor | None
    ) -> Regions:
        plan = tiling.plan_windows(pixels.shape[1], pixels.shape[0], tiles)
        if len(plan) == 1 or (boxes is not None and not len(boxes)):
            return self._encode_crops([pixels], None if boxes is None else [boxes])
        if boxes is None:
            regions = tiling.encode_tiles(self._encode_crops, pixels, tiles, self.batch_size)
        else:
            regions = tiling.encode_boxes_in_tiles(self._encode_crops, pixels, plan, boxes)
        # "On the left" means of the photo, not of a tile.
        shares = regions.boxes / upload_like(pixels.shape[1::-1] * 2, regions.boxes)
        return regions._replace(features=self.model.relocate(regions.features, shares))

    @torch.no_grad()
    def encode(
        self, photos: Sequence[Photo], boxes: Sequence[np.ndarray] | None, tiles: int | None
    ) -> Regions:
        """The regions of ``photos``: their own, or the checked ``boxes`` (N, 4) of each."""
        pixels, scales = [p.pixels for p in photos], np.stack([p.scale for p in photos])
        given = None
        if boxes:
            given = [torch.from_numpy(own * s) for own, s in zip(boxes, scales, strict=True)]
        if all(len(tiling.plan_windows(own.shape[1], len(own), tiles)) == 1 for own in pixels):
            regions = self._encode_crops(pixels, given)
        else:
            parts = [
                self._encode_in_tiles(photo.as_array(), tiles, given[row] if given else None)
                for row, photo in enumerate(photos)
            ]
            regions = Regions.merge(parts, [[place] for place in range(len(parts))])
        if boxes:  # they come back exactly as given
            exact = pad_boxes(list(map(torch.from_numpy, boxes))).xyxy
            return regions._replace(boxes=to_device(exact, self.model.device))
        if (scales == 1).all():
            return regions
        sizes = upload_like([photo.size for photo in photos], regions.boxes)
        enlarged = regions.boxes / upload_like(scales, regions.boxes)[:, None]
        return regions._replace(boxes=clip_boxes(enlarged, sizes))
