"""ODVG JSON Lines, as used by Grounding DINO: one image a line, boxes as corners."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from dbnet_mm.data.readers.annotations import Annotations, Box, LabelledPhoto, Reader, class_names
from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import decode_json, read_bytes, read_json, read_lines, write_json
from dbnet_mm.utils.progress import progress


class _Region(msgspec.Struct):
    bbox: list[float | list[float]]
    phrase: str | list[str] | None  # mmdet's GoldG converter lists a box's several names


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


def companions(path: Path, finder: ImageFinder) -> list[Path]:
    """The label map, if there is one."""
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


def _read_label_map(path: Path) -> dict[str, str]:
    read_json(path, dict[str, str])  # checks the form, but would hide a repeated key
    return class_names(json.loads(read_bytes(path), object_pairs_hook=list), path)


def read(path: Path, finder: ImageFinder) -> Annotations:
    annotations = Annotations(path, "ODVG", "line", "corners", drop_repeats=True, has_classes=True)
    roots, label_maps = finder.roots_near(path), companions(path, finder)
    labels = _read_label_map(label_maps[0]) if label_maps else {}
    for number, text in enumerate(progress(read_lines(path), "Reading regions"), 1):
        if not text.strip():
            continue
        place = f"{path}, line {number}"
        line = decode_json(text, _Line, place)
        image = annotations.add_image(finder.by_name(line.filename, roots), line.width, line.height)
        for region in (line.grounding or _Grounding()).regions:
            annotations.has_classes = False
            phrases = region.phrase if isinstance(region.phrase, list) else [region.phrase or ""]
            # A missing phrase or box is added as an empty one, so that the report names it.
            for phrase in map(annotations.add_text, phrases or [""]):
                for box in _boxes(region, place) or [(0, 0, 0, 0)]:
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


def photo_folder(position: int) -> str:
    return "images"


def write(folder: Path, classes: Sequence[str], photos: Sequence[LabelledPhoto]) -> None:
    """Detection records and a label map, as mmdet's ``ODVGDataset`` takes them."""
    with (folder / "annotations.jsonl").open("w", encoding="utf-8") as file:
        for photo in photos:
            instances = [
                {"bbox": box, "label": label, "category": classes[label]}
                for label, box in photo.objects
            ]
            record = {"filename": photo.path.name, "height": photo.height, "width": photo.width}
            file.write(json.dumps(record | {"detection": {"instances": instances}}) + "\n")
    write_json(folder / "label_map.json", dict(enumerate(classes)))
