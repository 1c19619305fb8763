"""Which phrases are asked of which test image, at levels 0, 1 and 2.

A query is a pair of a phrase and an image. While sets are built, a pair is one integer: the
phrase's index times the number of images, plus the image's position among them.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dbnet_mm.data.tables.columns import Ragged
from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.text.stuff import is_stuff
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import atomic_file
from dbnet_mm.utils.progress import progress

LEVELS = (0, 1, 2)


def in_level(levels: np.ndarray, level: int) -> np.ndarray:
    """Which queries belong to ``level``. A query's entry in ``levels`` has one bit a level."""
    return (levels & (1 << level)) > 0


class ImageQueries(NamedTuple):
    """All that is needed to score one image's results. Q queries, G annotated boxes."""

    order: int  # the image's place in the split, which settles ties
    image_id: int
    phrase_ids: np.ndarray  # (Q,)
    levels: np.ndarray  # (Q,) bit n is set if the query belongs to level n
    boxes: np.ndarray  # (G, 4)
    box_phrase_ids: np.ndarray  # (G,)
    box_crowd: np.ndarray  # (G,) bool
    has_classes: bool = False  # then every class is asked, even those that are in no level


@dataclass(frozen=True)
class QuerySets:
    """The queries of ``images``, up to ``level``."""

    table: PhraseTable
    images: np.ndarray
    level: int
    phrases: Ragged  # a row of phrase indices for each of the images
    levels: np.ndarray  # aligned with phrases.values
    official: bool

    def of_image(self, position: int) -> ImageQueries:
        table, image = self.table, self.images[position]
        regions = table.regions_of(image)
        return ImageQueries(
            position,
            int(table.image_ids[image]),
            table.phrase_ids[self.phrases[position]],
            Ragged(self.levels, self.phrases.offsets)[position].copy(),
            table.boxes[regions].copy(),
            table.phrase_ids[table.region_phrases[regions]],
            table.region_crowd[regions].copy(),
            table.info.has_classes,
        )


def _positions_by_phrase(table: PhraseTable, pairs: np.ndarray, count: int) -> Ragged:
    """For each of the table's phrases, the positions of the images that it is paired with."""
    return Ragged.grouped(pairs // count, pairs % count, len(table.phrases))


def _pairs_of(rows: Ragged, images: np.ndarray) -> np.ndarray:
    """The pairs in a column that has a row of phrases for each of the table's images, or none."""
    each = [rows[image] * len(images) + i for i, image in enumerate(images) if len(rows)]
    return np.concatenate([np.zeros(0, np.int64), *each])


def _drawn_pairs(
    table: PhraseTable, images: np.ndarray, own: np.ndarray, seed: int
) -> list[np.ndarray]:
    """The pairs of levels 1 and 2, by the paper's rules. ``own`` is level 0, sorted.

    Level 1 adds as many negative images as a phrase has positive ones; level 2 five times as
    many and at least 20, among them those of level 1. Stuff phrases are in neither.
    """
    rng, count = np.random.default_rng(seed), len(images)
    positives = _positions_by_phrase(table, own, count)
    verified = np.setdiff1d(_pairs_of(table.absent_phrases, images), own)
    negatives = _positions_by_phrase(table, verified, count)
    phrases = np.unique(own // count)
    level1, level2 = [own[:0]], [own[:0]]
    texts = table.phrases.take(phrases)
    for row, phrase in enumerate(progress(phrases.tolist(), "Drawing queries")):
        if is_stuff(texts[row]):
            continue
        present = positives[phrase]
        spare = len(negatives[phrase]) if table.info.federated else count - len(present)
        drawn = rng.choice(spare, min(max(20, 5 * len(present)), spare), replace=False)
        if table.info.federated:
            absent = negatives[phrase][drawn]
        else:  # the n-th of the images that lack the phrase, without listing them all
            absent = drawn + np.searchsorted(present - np.arange(len(present)), drawn, "right")
        pairs = phrase * count + np.concatenate([present, absent])
        level1.append(pairs[: 2 * len(present)])
        level2.append(pairs)
    return [np.concatenate(level1), np.concatenate(level2)]


def _given_pairs(table: PhraseTable, images: np.ndarray, level: int) -> list[np.ndarray] | None:
    """The source's own query sets, if it has them for these images."""
    given = [table.level1_queries, table.level2_queries]
    pairs = [_pairs_of(rows, images) for rows in given[:level]]
    found = [len(level_pairs) > 0 for level_pairs in pairs]
    if any(found) and not all(found):
        raise InputError(
            f"{table.info.source}: level{found.index(False) + 1}_im2p.json is missing or has "
            "no queries for this split. Add it, or choose a lower --level."
        )
    return pairs if any(found) else None


def _class_pairs(table: PhraseTable, images: np.ndarray) -> np.ndarray:
    """What COCO's AP needs asked besides level 0: every class, wherever it was looked for."""
    if table.info.federated:
        return _pairs_of(table.absent_phrases, images)
    return np.arange(len(table.phrases) * len(images) if table.info.has_classes else 0)


def _build(table: PhraseTable, images: np.ndarray, level: int, seed: int) -> dict[str, np.ndarray]:
    count = len(images)
    regions, positions = table.object_rows(images)
    own = np.unique(table.region_phrases[regions].astype(np.int64) * count + positions)
    given = _given_pairs(table, images, level)
    higher = given or (_drawn_pairs(table, images, own, seed) if level else [])
    by_level = [own, *higher[:level]]
    pairs = np.unique(np.concatenate([*by_level, _class_pairs(table, images)]))
    levels = np.zeros(len(pairs), np.uint8)
    for n, members in enumerate(by_level):
        levels[np.searchsorted(pairs, members)] |= 1 << n
    rows = Ragged.grouped(pairs % count, np.arange(len(pairs)), count)
    return {
        "phrases": (pairs // count)[rows.values].astype(np.int32),
        "offsets": rows.offsets,
        "levels": levels[rows.values],
        "official": np.array(given is not None or (not level and table.info.fixed_phrase_ids)),
    }


def query_sets(table: PhraseTable, images: np.ndarray, level: int, seed: int = 0) -> QuerySets:
    """The source's own query sets where it has them, else seeded ones. Kept beside the table."""
    if level not in LEVELS:
        raise InputError(f"The level must be 0, 1 or 2, not {level!r}.")
    key = hashlib.sha256(images.tobytes() + table.info.stamp.encode()).hexdigest()[:16]
    path = Path(table.info.folder) / f"sets-{key}-{level}-{seed}.npz"
    if not path.is_file():
        arrays = _build(table, images, level, seed)
        with atomic_file(path) as draft:
            np.savez(draft, allow_pickle=False, **arrays)
    with np.load(path) as saved:
        phrases = Ragged(saved["phrases"], saved["offsets"])
        return QuerySets(table, images, level, phrases, saved["levels"], bool(saved["official"]))
