"""Assigning images to train, val and test."""

import hashlib
from pathlib import Path

import numpy as np

from dbnet_mm.data.readers.annotations import SPLITS, ImageRecord
from dbnet_mm.data.tables.report import Report
from dbnet_mm.data.tables.table import UNUSED
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json

_HELD_OUT_SHARE = 0.1
_HELD_OUT_MAX = 5_000
_NAMES = {"valid": "val", "validation": "val", "training": "train", "testing": "test"}


def read_split_file(path: Path) -> dict[str, list]:
    """``{"train": [...], "val": [...], "test": [...]}`` with image ids or file names."""
    splits: dict[str, list] = {}
    for name, images in read_json(path, dict[str, list[int | float | str]]).items():
        split = _NAMES.get(name.strip().lower(), name.strip().lower())
        if split not in (*SPLITS, "unused"):
            raise InputError(f"{path}: unknown split {name!r}. Use train, val and test.")
        if split != "unused":
            splits.setdefault(split, []).extend(images)
    return splits


def listed_split(
    images: list[ImageRecord], splits: dict[str, list], origin: Path, report: Report
) -> np.ndarray:
    index: dict[str, int | None] = {}
    for i, image in enumerate(images):
        for name in (image.path.name, f"{image.path.parent.name}/{image.path.name}"):
            index[name] = None if name in index else i
    index |= {str(image.id): i for i, image in enumerate(images)}

    result = np.full(len(images), UNUSED, np.uint8)
    for split, keys in splits.items():
        absent = []
        for key in keys:
            name = f"{key:.0f}" if isinstance(key, float) else str(key).strip()
            if name not in index:
                absent.append(f"{name} ({split})")
                continue
            if (found := index[name]) is None:
                raise InputError(f"{origin}: several images are named {name}. Add its folder.")
            if result[found] not in (UNUSED, SPLITS.index(split)):
                both = f"{SPLITS[result[found]]} and {split}"
                raise InputError(f"{origin}: image {name} is in both {both}.")
            result[found] = SPLITS.index(split)
        report.add("Images in the split file but not in the annotations", absent)
    if (result == UNUSED).all():
        raise InputError(f"{origin}: none of its images is in the annotations.")
    return result


def seeded_split(images: list[ImageRecord], seed: int) -> np.ndarray:
    """A tenth each for val and test, at most 5,000, whatever the order of the records."""
    keys = [hashlib.sha256(f"{seed}/{image.path.name!r}".encode()).digest() for image in images]
    order = sorted(range(len(images)), key=keys.__getitem__)
    test = min(int(len(images) * _HELD_OUT_SHARE), _HELD_OUT_MAX)
    val = max(test, len(images) > 1)
    result = np.zeros(len(images), np.uint8)
    result[order[:val]] = SPLITS.index("val")
    result[order[val : val + test]] = SPLITS.index("test")
    return result
