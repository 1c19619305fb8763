"""The DBNet authors' benchmark files: cleaned phrases with fixed ids, frequencies and queries."""

from pathlib import Path

import msgspec

from dbnet_mm.data.readers.annotations import SPLITS, Annotations, Id, Protocol, Reader
from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json

UNSPLIT_FILE = "region_description.json"
QUERY_FILES = {1: "level1_im2p.json", 2: "level2_im2p.json"}
_FREQUENCY_FILE = "freq.json"


class _Region(msgspec.Struct, gc=False):
    x: float
    y: float
    width: float
    height: float
    phrase_id: Id | None = None  # in the per-split files
    categ_id: Id | None = None  # in the unsplit file
    iscrowd: bool = False  # our addition, in the files written beside results


class _File(msgspec.Struct):
    im2rid: dict[Id, list[Id] | Id]  # MATLAB writes a list of one as a number
    rid2r: dict[Id, _Region]
    tid2p: dict[Id, str]


class _Frequency(msgspec.Struct):
    freq: list[int]


def split_file(folder: Path, split: str) -> Path:
    return folder / f"{split}_{UNSPLIT_FILE}"


def _parts(path: Path) -> dict[str, Path]:
    """The per-split files that ``path`` belongs with, or the unsplit file alone."""
    parts = {split: split_file(path.parent, split) for split in SPLITS}
    if path not in parts.values():
        return {"": path}
    return {split: part for split, part in parts.items() if part.is_file()}


def companions(path: Path, finder: ImageFinder) -> list[Path]:
    extras = [path.with_name(name) for name in (_FREQUENCY_FILE, *QUERY_FILES.values())]
    return [file for file in (*_parts(path).values(), *extras) if file.is_file()]


def _as_list(ids: list[int] | int) -> list[int]:
    return ids if isinstance(ids, list) else [ids]


def _read_queries(path: Path, phrases: dict[int, int]) -> dict[int, list[int]]:
    queries = {k: _as_list(v) for k, v in read_json(path, dict[Id, list[Id] | Id]).items()}
    for image_id, ids in queries.items():
        if unknown := [i for i in ids if i not in phrases]:
            raise InputError(f"{path}, image {image_id}: phrase {unknown[0]} is not in tid2p.")
    return queries


def read(path: Path, finder: ImageFinder) -> Annotations:
    annotations = Annotations(path, "DBNet protocol", "region", "size", trust_pixels=True)
    parts, folders = _parts(path), finder.genome_folders(path)
    files = {split: read_json(part, _File) for split, part in parts.items()}
    texts = {id: text for file in files.values() for id, text in file.tid2p.items()}
    protocol = annotations.protocol = Protocol(sorted(texts))
    annotations.texts = [texts[id] for id in protocol.phrase_ids]
    phrases = {id: index for index, id in enumerate(protocol.phrase_ids)}

    for split, file in files.items():
        if split:
            protocol.splits[split] = list(file.im2rid)
        for image_id, region_ids in file.im2rid.items():
            image = annotations.add_image(finder.by_id(image_id, folders), id=image_id)
            for region_id in _as_list(region_ids):
                r = file.rid2r.get(region_id)
                text = r and phrases.get(r.categ_id if r.phrase_id is None else r.phrase_id)
                if text is None:
                    cause = "has no phrase in tid2p" if r else "is not in rid2r"
                    raise InputError(
                        f"{parts[split]}, image {image_id}: region {region_id} {cause}."
                    )
                box = r.x, r.y, r.x + r.width, r.y + r.height
                annotations.add_region(image, text, box, region_id, r.iscrowd)

    if (frequency := path.with_name(_FREQUENCY_FILE)).is_file():
        protocol.frequency = read_json(frequency, _Frequency).freq
        if protocol.phrase_ids and not set(phrases) <= set(range(1, len(protocol.frequency) + 1)):
            raise InputError(f"{frequency}: it has no count for some phrases of {path.name}.")
    for level, name in QUERY_FILES.items():
        if path.with_name(name).is_file():
            protocol.queries[level] = _read_queries(path.with_name(name), phrases)
    return annotations


READER = Reader(read, companions, phrases_are_final=True)
