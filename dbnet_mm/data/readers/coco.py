"""COCO JSON and its dialects: LVIS, MDETR's grounding files, and what labelling tools export."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from dbnet_mm.data.readers.annotations import (
    Annotations,
    Box,
    LabelledPhoto,
    Reader,
    class_names,
    rotated,
)
from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json, write_json
from dbnet_mm.utils.limits import MAX_COORDINATE
from dbnet_mm.utils.progress import progress

_Key = int | str
_SENTENCE = re.compile(r"\S.*?(?:[.?](?=\s)|$)", re.DOTALL)


class _Image(msgspec.Struct, gc=False):
    id: _Key
    file_name: str | None = None
    width: float | None = None
    height: float | None = None
    # MDETR
    caption: str | None = None
    dataset_name: str | None = None
    data_source: str | None = None
    # LVIS
    coco_url: str | None = None
    neg_category_ids: list[_Key] | None = None
    not_exhaustive_category_ids: list[_Key] | None = None

    def __post_init__(self) -> None:
        if not (self.file_name or self.coco_url):
            raise ValueError("Object has neither `file_name` nor `coco_url`")

    @property
    def name(self) -> str:
        """The end of a URL, such as 'val2017/1.jpg', stands in for a missing file name."""
        return self.file_name or "/".join(str(self.coco_url).split("/")[-2:])


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Key
    bbox: Box
    category_id: _Key | None = None
    iscrowd: bool | float | None = False
    tokens_positive: list[tuple[int, int]] | None = None  # MDETR
    attributes: Any = None  # CVAT
    segmentation: msgspec.Raw = msgspec.Raw()  # not parsed: it is most of a file


class _Category(msgspec.Struct):
    id: _Key
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


def _grounded_phrases(image: _Image, annotation: _Annotation, place: str) -> list[str]:
    """The parts of an image's caption that name a box."""
    caption, spans = image.caption or "", sorted(annotation.tokens_positive or ())
    dataset = (image.dataset_name or "").lower()
    # A referring expression describes its box as a whole; its spans mark only the head noun.
    if not spans or dataset.startswith(("refcoco", "refexp")):
        return [caption]
    if not all(0 <= start < min(end, len(caption)) for start, end in spans):
        raise InputError(f"{place}: tokens_positive {spans} lies outside {caption!r}.")
    if dataset == "mixed" and image.data_source == "coco":  # several expressions, one a sentence
        return [
            sentence[0]
            for sentence in _SENTENCE.finditer(caption)
            if any(start < sentence.end() and end > sentence.start() for start, end in spans)
        ] or [caption]

    # Neighbouring spans are one phrase. Spans with words between them are two names for the box.
    phrases: list[str] = []
    previous_end = 0
    for start, end in spans:
        if phrases and not re.search(r"[\w.]", caption[previous_end:start]):
            phrases[-1] += f" {caption[start:end]}"
        else:
            phrases.append(caption[start:end])
        previous_end = end
    return phrases


def _box_of(annotation: _Annotation, place: str) -> tuple[Box, bool]:
    """The upright box, and whether it is a crowd."""
    x, y, width, height = annotation.bbox
    box, crowd = (x, y, x + width, y + height), bool(annotation.iscrowd)
    attributes = annotation.attributes
    if not isinstance(attributes, dict):
        return box, crowd
    # CVAT, which writes 'occluded' for every shape, sets iscrowd to say that the shape is a mask.
    if "occluded" in attributes and bytes(annotation.segmentation).startswith(b"{"):
        crowd = str(attributes.get("is_crowd")).lower() in ("true", "1")
    try:
        degrees = float(attributes.get("rotation") or 0)
        return rotated(box, degrees) if degrees else box, crowd
    except (TypeError, ValueError):
        cause = f"the rotation {attributes['rotation']!r} is not a number of degrees"
        raise InputError(f"{place}: {cause}.") from None


def _add_images(
    annotations: Annotations, images: list[_Image], finder: ImageFinder
) -> dict[str, tuple[int, _Image]]:
    """Returns each image's index and record, by its id."""
    roots = finder.roots_near(annotations.source)
    numeric = all(str(image.id).isdecimal() and int(image.id) < 2**63 for image in images)
    by_id: dict[str, tuple[int, _Image]] = {}
    for image in images:
        file = finder.by_name(image.name, roots)
        id = int(image.id) if numeric else None
        index = annotations.add_image(file, image.width, image.height, id, image.id)
        if by_id.setdefault(str(image.id), (index, image)) != (index, image):
            raise InputError(f"{annotations.source}: two images have the id {image.id}.")
    return by_id


def _class_name(names: dict[str, str], id: _Key | None, place: str) -> str:
    if not names.get(str(id)):
        raise InputError(f"{place}: there is no named category with the id {id}.")
    return names[str(id)]


def _add_federated_labels(
    annotations: Annotations, images: dict[str, tuple[int, _Image]], names: dict[str, str]
) -> None:
    """LVIS says which classes were looked for in vain, and which were labelled only in part."""
    annotations.format, annotations.absent = "LVIS", []
    for index, image in images.values():
        place = f"{annotations.source}, image {image.id}"
        for id in image.neg_category_ids or ():
            annotations.absent.append((index, annotations.add_text(_class_name(names, id, place))))
        # Unlabelled ones may be anywhere, so a box that matches no label is neither true nor false.
        everywhere = 0, 0, image.width or MAX_COORDINATE, image.height or MAX_COORDINATE
        for id in image.not_exhaustive_category_ids or ():
            text = annotations.add_text(_class_name(names, id, place))
            annotations.add_region(index, text, everywhere, -1, crowd=True)


def read(path: Path, finder: ImageFinder) -> Annotations:
    file = read_json(path, _File)
    grounding = any(a.tokens_positive for a in file.annotations) or any(
        image.caption and image.dataset_name for image in file.images
    )
    grounding |= not file.categories and any(image.caption for image in file.images)
    annotations = Annotations(path, "MDETR" if grounding else "COCO", "annotations entry", "size")
    annotations.drop_repeats, annotations.has_classes = grounding, not grounding
    images = _add_images(annotations, file.images, finder)
    names = class_names(((category.id, category.name) for category in file.categories), path)
    for number, entry in enumerate(progress(file.annotations, "Reading regions")):
        place = f"{path}, annotations entry {number}"
        if str(entry.image_id) not in images:
            raise InputError(f"{place}: there is no image with the id {entry.image_id}.")
        index, image = images[str(entry.image_id)]
        if grounding and image.caption is not None:
            phrases = _grounded_phrases(image, entry, place)
        else:
            phrases = [_class_name(names, entry.category_id, place)]
        box, crowd = _box_of(entry, place)
        for phrase in phrases:
            annotations.add_region(index, annotations.add_text(phrase), box, number, crowd)
    if any(image.neg_category_ids is not None for image in file.images):
        _add_federated_labels(annotations, images, names)
    return annotations


READER = Reader(read)


def photo_folder(position: int) -> str:
    return "images/default"


def write(folder: Path, classes: Sequence[str], photos: Sequence[LabelledPhoto]) -> None:
    """CVAT's layout, with ids from 1."""
    images: list[dict] = []
    entries: list[dict] = []
    for image_id, photo in enumerate(photos, 1):
        size = {"width": photo.width, "height": photo.height}
        images.append({"id": image_id, "file_name": photo.path.name, **size})
        for label, (x1, y1, x2, y2) in photo.objects:
            entries.append(
                {
                    "id": len(entries) + 1,
                    "image_id": image_id,
                    "category_id": label + 1,
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                    "segmentation": [],
                    "iscrowd": 0,
                }
            )
    categories = [{"id": i, "name": name, "supercategory": ""} for i, name in enumerate(classes, 1)]
    content = {"categories": categories, "images": images, "annotations": entries}
    path = folder / "annotations" / "instances_default.json"
    write_json(path, {"info": {}, "licenses": [], **content}, indent=None)
