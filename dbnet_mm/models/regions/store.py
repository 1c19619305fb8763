"""Encoded photos on disk, so that a second run on the same photos starts at once."""

import hashlib
from collections.abc import Callable, Sequence

import torch
from safetensors.torch import load, save
from torch import Tensor

from dbnet_mm.models.structures import Regions
from dbnet_mm.utils.disk_cache import DiskCache

LIMIT_VARIABLE = "DBNET_MM_PHOTO_CACHE_MB"
_DEFAULT_MB = 2000  # about 1,300 photos of the default model


def _name_of(image: Tensor) -> str:
    pixels = image.permute(1, 2, 0).cpu().contiguous().numpy()
    return f"{pixels.shape} {hashlib.sha256(pixels.data).hexdigest()}"


def _packed(regions: Regions) -> bytes:
    boxes, features = regions.boxes[regions.valid], regions.features[regions.valid]
    return save({"boxes": boxes.cpu(), "features": features.half().cpu()})


class PhotoStore(DiskCache):
    """A pathway's own regions by a photo's pixels, with the features in float16."""

    def __init__(self, model_key: str) -> None:
        super().__init__("photos", model_key, LIMIT_VARIABLE, _DEFAULT_MB)

    def get(
        self,
        images: Sequence[Tensor],
        encode: Callable[[list[Tensor]], Regions],
        device: torch.device,
    ) -> Regions:
        """What ``encode`` gives for ``images``. It is rounded alike, whether stored or new."""
        names = list(map(_name_of, images))
        packed = self.read_bytes(names)
        if new := {n: image for n, image in zip(names, images, strict=True) if n not in packed}:
            regions = encode(list(new.values()))
            encoded = {name: _packed(regions.of_image(row)) for row, name in enumerate(new)}
            self.write_bytes(encoded)
            packed |= encoded
        parts = [
            Regions.of_one(own["boxes"].to(device), own["features"].to(device).float())
            for own in (load(packed[name]) for name in names)
        ]
        return Regions.merge(parts, [[place] for place in range(len(parts))])
