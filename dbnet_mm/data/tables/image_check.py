"""Comparing the image files with their records."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dbnet_mm.data.readers.annotations import Annotations
from dbnet_mm.data.tables.report import Report
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import ImageError, probe_image
from dbnet_mm.utils.prefetch import prefetch
from dbnet_mm.utils.progress import progress

Size = tuple[int, int]


class ImageFacts(NamedTuple):
    readable: np.ndarray  # (N,) bool
    upright: np.ndarray  # (N,) bool
    sizes: np.ndarray  # (N, 2) width and height; infinite where unknown
    digests: np.ndarray  # (N,) uint64; 0 where unknown

    @classmethod
    def assumed(cls, count: int) -> "ImageFacts":
        sizes, digests = np.full((count, 2), np.inf), np.zeros(count, np.uint64)
        return cls(np.ones(count, bool), np.ones(count, bool), sizes, digests)


def _probe(path: Path) -> tuple[Size, Size, int]:
    """The size as stored, the size upright, and a digest that every copy of the file shares."""
    stored, upright = probe_image(path)
    return stored, upright, int.from_bytes(hashlib.sha256(path.read_bytes()).digest()[:8], "big")


def _diagnose(recorded: Size, decoded: Size) -> str:
    if recorded == decoded[::-1]:
        return "it looks rotated"
    if abs(recorded[0] * decoded[1] / (recorded[1] * decoded[0] or 1) - 1) < 0.02:
        return "it looks rescaled"
    return "it looks rescaled unevenly, or cropped"


def check_images(annotations: Annotations, report: Report) -> ImageFacts:
    """Decode every image once. Stops where a wrong size would misplace the boxes."""
    images = annotations.images
    facts = ImageFacts.assumed(len(images))
    unreadable: list[str] = []
    resized: list[str] = []
    unturned: list[str] = []
    decoding = prefetch(_probe, (image.path for image in images), ahead=32)
    probes = progress(decoding, "Checking images", len(images))
    for i, (image, probe) in enumerate(zip(images, probes, strict=True)):
        if isinstance(probe, ImageError):
            facts.readable[i] = False
            unreadable.append(str(probe))
            continue
        stored, decoded, facts.digests[i] = probe
        if annotations.trust_pixels and image.size == stored != decoded:
            facts.upright[i], decoded = False, stored
            unturned.append(str(image.path))
        elif image.size and image.size != decoded:
            sizes = "recorded as {}x{} but decodes to {}x{}".format(*image.size, *decoded)
            resized.append(f"{image.path}: {sizes}; {_diagnose(image.size, decoded)}")
        facts.sizes[i] = decoded

    if not facts.readable.any():
        raise InputError(
            f"{annotations.source}: none of its {len(images):,} images can be read. The first is "
            f"{unreadable[0]}. Name the image folder with --images."
        )
    if resized and not annotations.trust_pixels:
        raise InputError(
            f"{annotations.source}: the boxes of {len(resized):,} images would be misplaced. "
            "Annotate the upright images at their present size, or restore the originals.\n  "
            + "\n  ".join(resized)
        )
    report.add("Missing or corrupt images (not trained on; misses in testing)", unreadable)
    report.add("Images whose size differs from the record (the decoded size is used)", resized)
    report.add("Images recorded before EXIF rotation (the rotation is ignored)", unturned)
    return facts
