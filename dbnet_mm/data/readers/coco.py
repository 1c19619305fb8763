"""COCO JSON. Phrases are category names, or come from captions as in MDETR's grounding files."""

from pathlib import Path

import msgspec

from dbnet_mm.data.readers.annotations import Annotations, Box, Reader
from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json
from dbnet_mm.utils.progress import progress

_Key = int | str


class _Image(msgspec.Struct, gc=False):
    id: _Key
    file_name: str
    width: float | None = None
    height: float | None = None
    caption: str | None = None
    dataset_name: str | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Key
    bbox: Box
    category_id: _Key | None = None
    iscrowd: bool | float | None = False
    tokens_positive: list[tuple[int, int]] | None = None


class _Category(msgspec.Struct):
    id: _Key
    name: str


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category] = []


def companions(path: Path) -> list[Path]:
    return []


def _grounded_phrase(image: _Image, annotation: _Annotation, place: str) -> str:
    caption, spans = image.caption or "", sorted(annotation.tokens_positive or ())
    # A referring expression describes its box as a whole; its spans mark only the head noun.
    if not spans or (image.dataset_name or "").lower().startswith(("refcoco", "refexp")):
        return caption
    if not all(0 <= start < min(end, len(caption)) for start, end in spans):
        raise InputError(f"{place}: tokens_positive {spans} lies outside {caption!r}.")
    return " ".join(caption[start:end] for start, end in spans)


def _add_images(
    annotations: Annotations, images: list[_Image], finder: ImageFinder
) -> dict[str, tuple[int, _Image]]:
    numeric = all(str(image.id).isdecimal() and int(image.id) < 2**63 for image in images)
    by_id: dict[str, tuple[int, _Image]] = {}
    for image in images:
        file = finder.by_name(image.file_name)
        id = int(image.id) if numeric else None
        index = annotations.add_image(file, image.width, image.height, id)
        if by_id.setdefault(str(image.id), (index, image)) != (index, image):
            raise InputError(f"{annotations.source}: two images have the id {image.id}.")
    return by_id


def read(path: Path, finder: ImageFinder) -> Annotations:
    file = read_json(path, _File)
    grounding = any(a.tokens_positive for a in file.annotations) or any(
        image.caption and image.dataset_name for image in file.images
    )
    grounding |= not file.categories and any(image.caption for image in file.images)
    annotations = Annotations(path, "MDETR" if grounding else "COCO", "annotations entry")
    annotations.drop_repeats, annotations.has_classes = grounding, not grounding
    images = _add_images(annotations, file.images, finder)
    names = {str(category.id): category.name.replace("_", " ") for category in file.categories}
    for number, a in enumerate(progress(file.annotations, "Reading regions")):
        place = f"{path}, annotations entry {number}"
        if str(a.image_id) not in images:
            raise InputError(f"{place}: there is no image with the id {a.image_id}.")
        index, image = images[str(a.image_id)]
        if grounding and image.caption is not None:
            phrase = _grounded_phrase(image, a, place)
        elif (phrase := names.get(str(a.category_id), "")) == "":
            raise InputError(f"{place}: there is no named category with the id {a.category_id}.")
        x, y, width, height = a.bbox
        box = x, y, x + width, y + height
        annotations.add_region(index, annotations.add_text(phrase), box, number, bool(a.iscrowd))
    return annotations


READER = Reader(read, companions)
