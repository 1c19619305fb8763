"""The phrase table, split and query sets that give a folder of results its meaning.

They are written in the authors' formats under ``protocol/``, so the official evaluator reads
them too. ``results.json`` says which data they came from.
"""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from dbnet_mm.data.readers.protocol import QUERY_FILES, split_file
from dbnet_mm.data.tables.queries import QuerySets, in_level
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json, write_json

PROTOCOL_FOLDER = "protocol"
ORIGIN_FILE = "results.json"
_VERSION = 1


class Origin(msgspec.Struct):
    format_version: int
    source: str
    digest: str
    split: str
    level: int
    official_queries: bool
    left_out: list[int] = []  # ids of the split's images that the model was trained on


def _whole(value: float) -> float:
    return int(value) if value.is_integer() else value


def write_protocol(folder: Path, sets: QuerySets, split: str, left_out: Sequence[int] = ()) -> None:
    table = sets.table
    image_ids = table.image_ids[sets.images].tolist()
    by_image, regions, used = {}, {}, [sets.phrases.values]
    for image_id, image in zip(image_ids, sets.images, strict=True):
        rows = table.regions_of(image)
        by_image[image_id] = list(range(rows.start + 1, rows.stop + 1))
        used.append(table.region_phrases[rows])
        for id, (x1, y1, x2, y2), phrase_id, crowd in zip(
            by_image[image_id],
            table.boxes[rows].tolist(),
            table.phrase_ids[used[-1]].tolist(),
            table.region_crowd[rows],
            strict=True,
        ):
            box = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}
            regions[id] = {k: _whole(v) for k, v in box.items()} | {"phrase_id": phrase_id}
            if crowd:
                regions[id]["iscrowd"] = 1
    phrases = np.unique(np.concatenate(used))
    texts = dict(zip(table.phrase_ids[phrases].tolist(), table.phrases.take(phrases), strict=True))

    out = folder / PROTOCOL_FOLDER
    annotations = {"im2rid": by_image, "rid2r": regions, "tid2p": texts}
    write_json(split_file(out, "test"), annotations, indent=None)
    write_json(out / "subset_splits.json", {"train": [], "val": [], "test": image_ids}, indent=None)
    for level in range(1, sets.level + 1):
        queries = map(sets.of_image, range(len(image_ids)))
        asked = {q.image_id: q.phrase_ids[in_level(q.levels, level)].tolist() for q in queries}
        write_json(out / QUERY_FILES[level], asked, indent=None)
    info = table.info
    origin = Origin(
        _VERSION, info.source, info.digest, split, sets.level, sets.official, [*left_out]
    )
    write_json(folder / ORIGIN_FILE, msgspec.to_builtins(origin))


def read_origin(folder: Path) -> Origin | None:
    path = folder / ORIGIN_FILE
    if not (path.is_file() and (folder / PROTOCOL_FOLDER).is_dir()):
        return None
    origin = read_json(path, Origin)
    if origin.format_version > _VERSION:
        raise InputError(f"{path} was written by a newer dbnet_mm. Upgrade to read it.")
    return origin
