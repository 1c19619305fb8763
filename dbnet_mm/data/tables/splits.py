"""Assigning images to train, val and test.

A split file comes first, then the source's own layout, then a seeded draw. Each gives an (N,)
array of indices into ``SPLITS``, with ``UNUSED`` for an image that is in none.
"""

import hashlib
import json
from pathlib import Path

import numpy as np

from dbnet_mm.data.readers.annotations import SPLIT_NAMES, SPLITS, Annotations, ImageRecord
from dbnet_mm.data.readers.finder import loose_name
from dbnet_mm.data.tables.report import Report
from dbnet_mm.data.tables.table import UNUSED
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_bytes, read_json

TRAIN, VAL, TEST = range(len(SPLITS))
_HELD_OUT_SHARE = 0.1
_HELD_OUT_MAX = 5_000
_SEVERAL = -1  # in place of an image's index, for a name that several images have

Key = int | float | str  # an image, as a split file names it


def _read_split_file(path: Path) -> dict[str, list[Key]]:
    """``{"train": [...], "val": [...], "test": [...]}`` with image ids or file names."""
    read_json(path, dict[str, list[Key]])  # checks the form, but would hide a repeated key
    splits: dict[str, list[Key]] = {}
    for name, keys in json.loads(read_bytes(path), object_pairs_hook=list):
        if split := SPLIT_NAMES.get(name.strip().lower()):
            splits.setdefault(split, []).extend(keys)
        elif name.strip().lower() != "unused":
            raise InputError(f"{path}: unknown split {name!r}. Use train, val and test.")
    return splits


def _text(key: Key) -> str:
    if isinstance(key, float) and key.is_integer():
        return str(int(key))
    return str(key).strip().replace("\\", "/").removeprefix("./")


def _index_by_name(images: list[ImageRecord]) -> dict[str, int]:
    """Each image under its name, with or without its suffix and up to two of its folders."""
    exact: dict[str, int] = {}
    loose: dict[str, int] = {}
    for i, image in enumerate(images):
        for name in {image.path.name, image.path.stem}:
            parts = (*image.path.parts[-3:-1], name)
            for tail in ("/".join(parts[start:]) for start in range(len(parts))):
                for index, key in ((exact, tail), (loose, loose_name(tail))):
                    index[key] = _SEVERAL if key in index else i
    return loose | exact | {str(image.path): i for i, image in enumerate(images)}


def _index_for(images: list[ImageRecord], keys: list[Key], origin: Path) -> dict[str, int]:
    """Looks images up by id or name. '7' may be either, so the whole file decides which it is."""
    by_id = {image.key: i for i, image in enumerate(images) if image.key is not None}
    if all(not isinstance(key, str) and _text(key) in by_id for key in keys):
        return by_id
    by_name = _index_by_name(images)
    numbers = list(filter(str.isdecimal, map(_text, keys)))
    ids, names = (sum(number in index for number in numbers) for index in (by_id, by_name))
    if ids == names:
        for key in (_text(key) for key in keys if isinstance(key, str)):
            if key in by_id and by_name.get(key, _SEVERAL) not in (by_id[key], _SEVERAL):
                raise InputError(
                    f"{origin}: {key!r} is the id of {images[by_id[key]].path.name} and the name "
                    f"of {images[by_name[key]].path.name}. Write ids as numbers, without quotes, "
                    "or file names with their suffix."
                )
    return by_name | by_id if ids >= names else by_id | by_name


def _listed_split(
    images: list[ImageRecord], listed: dict[str, list], origin: Path, report: Report
) -> np.ndarray:
    index = _index_for(images, [key for keys in listed.values() for key in keys], origin)
    splits = np.full(len(images), UNUSED, np.uint8)
    for split, keys in listed.items():
        absent = []
        for name in map(_text, keys):
            if (found := index.get(name, index.get(loose_name(name)))) is None:
                absent.append(f"{name} ({split})")
            elif found == _SEVERAL:
                raise InputError(f"{origin}: several images are named {name}. Add its folder.")
            elif splits[found] not in (UNUSED, SPLITS.index(split)):
                both = f"{SPLITS[splits[found]]} and {split}"
                raise InputError(f"{origin}: image {name} is in both {both}.")
            else:
                splits[found] = SPLITS.index(split)
        report.add("Images in the split file but not in the annotations", absent)
    if (splits == UNUSED).all():
        raise InputError(f"{origin}: none of its images is in the annotations.")
    return splits


def _shuffled(images: list[ImageRecord], among: np.ndarray, seed: int) -> tuple[list[int], int]:
    """``among`` in a seeded order that ignores the order of the records, and a tenth's count."""

    def lot(i: int) -> bytes:
        return hashlib.sha256(f"{seed}/{images[i].path.name!r}".encode()).digest()

    return sorted(among.tolist(), key=lot), min(int(len(among) * _HELD_OUT_SHARE), _HELD_OUT_MAX)


def _own_split(annotations: Annotations, report: Report) -> np.ndarray:
    """The layout's splits. An image that is in two stays in val, or else in test."""
    splits = np.full(len(annotations.images), UNUSED, np.uint8)
    repeated = np.zeros(len(splits), bool)
    training = set(annotations.splits.get("train", []))
    for split in (TRAIN, TEST, VAL):
        members = annotations.splits.get(SPLITS[split], [])
        if split != TRAIN and training and training.issubset(members):
            splits[np.setdiff1d(members, list(training)).astype(int)] = split
            continue  # as in 'train: images' with 'val: images', which holds nothing out
        repeated[members] = splits[members] != UNUSED
        splits[members] = split
    names = [str(annotations.images[i].path) for i in np.flatnonzero(repeated)]
    report.add("Images listed in two splits (kept in one)", names)
    return splits


def _drawn_split(annotations: Annotations, splits: np.ndarray, seed: int) -> np.ndarray:
    """Divides the images that are in use: a tenth each for val and test, at most 5,000."""
    order, test = _shuffled(annotations.images, np.flatnonzero(splits != UNUSED), seed)
    val = max(test, len(order) > 1)
    splits[order] = TRAIN
    splits[order[:val]] = VAL
    splits[order[val : val + test]] = TEST
    return splits


def assign_splits(
    annotations: Annotations, split_file: Path | None, seed: int, report: Report
) -> tuple[np.ndarray, bool]:
    """Each image's split, and whether the splits were given and not drawn."""
    images, protocol, given = annotations.images, annotations.protocol, True
    if split_file:
        splits = _listed_split(images, _read_split_file(split_file), split_file, report)
        how = f"Split from {split_file.name}"
    elif protocol and protocol.splits:
        splits = _listed_split(images, protocol.splits, annotations.source, report)
        how = "Split from the per-split files"
    else:
        own = _own_split(annotations, report) if annotations.splits else None
        splits = np.full(len(images), TRAIN, np.uint8) if own is None else own
        how = "The source's own split"
        # Tools export a dataset that was never divided as one split, often under two names.
        if len(set(splits.tolist()) - {UNUSED}) == 1:
            splits, given = _drawn_split(annotations, splits, seed), False
            how = f"No split was given, so the images were split at random with seed {seed}"
        elif VAL not in splits and (splits == TRAIN).sum() > 1:
            order, count = _shuffled(images, np.flatnonzero(splits == TRAIN), seed)
            splits[order[: max(count, 1)]] = VAL
            how += f", with val drawn from train with seed {seed}"

    counts = zip(np.bincount(splits, minlength=4), (*SPLITS, "unused"), strict=True)
    report.facts.append(f"{how}: " + ", ".join(f"{n:,} {name}" for n, name in counts if n))
    unused = np.flatnonzero(splits == UNUSED)
    report.add("Images in no split (not used)", [images[i].path.name for i in unused])
    return splits, given
