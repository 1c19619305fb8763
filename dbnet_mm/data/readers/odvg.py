"""ODVG JSON Lines, as used by Grounding DINO: one image a line, boxes as corners."""

from pathlib import Path

import msgspec

from dbnet_mm.data.readers.annotations import Annotations, Box, Reader
from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import decode_json, read_json, read_lines
from dbnet_mm.utils.progress import progress


class _Region(msgspec.Struct):
    bbox: list[float | list[float]]
    phrase: str | None


class _Grounding(msgspec.Struct):
    regions: list[_Region] = []


class _Instance(msgspec.Struct):
    bbox: Box
    label: int | str | None = None
    category: str | None = None
    iscrowd: bool | float | None = False


class _Detection(msgspec.Struct):
    instances: list[_Instance] = []


class _Line(msgspec.Struct):
    filename: str
    width: float | None = None
    height: float | None = None
    grounding: _Grounding | None = None
    detection: _Detection | None = None


def companions(path: Path) -> list[Path]:
    options = path.with_name(f"{path.stem}_label_map.json"), path.with_name("label_map.json")
    return [option for option in options if option.is_file()][:1]


def _boxes(region: _Region, place: str) -> list[Box]:
    nested = all(isinstance(item, list) for item in region.bbox)
    try:
        return msgspec.convert(region.bbox if nested else [region.bbox], list[Box])
    except msgspec.ValidationError:
        raise InputError(
            f"{place}: the bbox of {region.phrase!r} is {region.bbox}, "
            "not [x1, y1, x2, y2] or a list of those."
        ) from None


def read(path: Path, finder: ImageFinder) -> Annotations:
    annotations = Annotations(path, "ODVG", "line")
    annotations.drop_repeats = True
    labels = {k: v for file in companions(path) for k, v in read_json(file, dict[str, str]).items()}
    annotations.has_classes = True
    for number, text in enumerate(progress(read_lines(path), "Reading regions"), 1):
        if not text.strip():
            continue
        place = f"{path}, line {number}"
        line = decode_json(text, _Line, place)
        image = annotations.add_image(finder.by_name(line.filename), line.width, line.height)
        for region in (line.grounding or _Grounding()).regions:
            annotations.has_classes = False
            phrase = annotations.add_text(region.phrase or "")
            for box in _boxes(region, place) or [(0, 0, 0, 0)]:  # no box is reported as empty
                annotations.add_region(image, phrase, box, number)
        for instance in (line.detection or _Detection()).instances:
            name = instance.category or labels.get(str(instance.label))
            if name is None:
                raise InputError(
                    f'{place}: label {instance.label} has no name. Add a "category" to the '
                    'instance, or put label_map.json ({"0": "person", ...}) beside the file.'
                )
            phrase = annotations.add_text(name.replace("_", " "))
            annotations.add_region(image, phrase, instance.bbox, number, bool(instance.iscrowd))
    return annotations


READER = Reader(read, companions)
