"""Pascal VOC: an XML file for each photo. The first pixel is 1, and a box includes both ends."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from dbnet_mm.data.readers.annotations import (
    SPLIT_NAMES,
    Annotations,
    Box,
    LabelledPhoto,
    Reader,
    rotated,
)
from dbnet_mm.data.readers.finder import ImageFinder, files_in, folders_under, loose_name
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_lines
from dbnet_mm.utils.progress import progress

_XML_FOLDERS = ("Annotations", "annotations", "labels")
_IMAGE_FOLDERS = ("JPEGImages", "images")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def is_voc_file(file: Path) -> bool:
    with file.open("rb") as stream:
        # Without its zero bytes, the tag is found in UTF-16 too.
        return bool(re.search(rb"<annotation[\s>]", stream.read(1 << 12).replace(b"\0", b"")))


def _xml_files(root: Path) -> list[tuple[str, Path]]:
    """The XML files in or just below ``root``, each with its name: its path without the suffix."""
    for base in (root / name for name in _XML_FOLDERS):
        files = [file for folder in folders_under(base) for file in files_in(folder, ".xml")]
        if files:
            return [(file.relative_to(base).with_suffix("").as_posix(), file) for file in files]
    return [
        (file.stem, file) for file in files_in(root, ".xml") or files_in(root / "images", ".xml")
    ]


def _parts(path: Path) -> dict[Path, list[tuple[str, Path]]]:
    """The XML files by the folder that they belong to: ``path``, or a folder for each split."""
    if path.is_file():
        return {path.parent: [(path.stem, path)]}
    if files := _xml_files(path):
        return {path: files}
    return {path / name: files for name in SPLIT_NAMES if (files := _xml_files(path / name))}


def find(folder: Path) -> Path | None:
    """``folder``, if it is a VOC dataset."""
    files = [file for part in _parts(folder).values() for _, file in part[:10]]
    return folder if any(map(is_voc_file, files)) else None


def _split_lists(path: Path) -> dict[str, Path]:
    names = (*SPLIT_NAMES, "trainval")
    files = files_in(path / "ImageSets" / "Main", ".txt")
    return {file.stem.lower(): file for file in files if file.stem.lower() in names}


def companions(path: Path, finder: ImageFinder) -> list[Path]:
    files = [file for part in _parts(path).values() for _, file in part]
    return [*files, *_split_lists(path).values()]


def _parse(file: Path) -> Element:
    try:
        root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise InputError(f"{file}: not valid XML ({error})") from None
    if root.tag != "annotation":
        raise InputError(f"{file}: expected Pascal VOC's <annotation>, found <{root.tag}>.")
    return root


def _number(element: Element, tag: str, place: str, default: float | None = None) -> float:
    text = element.findtext(tag, "").strip()
    try:
        return default if default is not None and not text else float(text)
    except ValueError:
        raise InputError(f"{place}: <{tag}> must be a number, not {text!r}.") from None


def _box_of(element: Element, place: str) -> Box:
    x1, y1, x2, y2 = (_number(element, f"bndbox/{corner}", place) for corner in _CORNERS)
    # Tools that count from 0 write 0 at the edge, which is no reason to leave the photo.
    box = x1 - 1 if x1 >= 1 else x1, y1 - 1 if y1 >= 1 else y1, x2, y2
    degrees = _number(element, "attributes/attribute[name='rotation']/value", place, 0)
    return rotated(box, degrees) if 0 < abs(degrees) < float("inf") else box


def _photo_folders(root: Path, subfolder: Path, finder: ImageFinder) -> tuple[Path, ...]:
    if finder.images:
        return finder.images / subfolder, finder.images / root.name, finder.images
    above = root.parent if root.name in _XML_FOLDERS else root
    return *(above / name / subfolder for name in _IMAGE_FOLDERS), root


def _add_file(
    annotations: Annotations, file: Path, folders: tuple[Path, ...], finder: ImageFinder
) -> int:
    """Returns the image's index."""
    root = _parse(file)
    # The file's own name comes first, because <filename> goes stale when both are renamed.
    recorded = root.findtext("filename", "").strip() or f"{file.stem}.jpg"
    photo = finder.by_stem(file.stem, folders)
    if photo is None or Path(recorded).stem == file.stem:
        named = finder.by_name(recorded, folders)
        photo = named if photo is None or named.is_file() else photo
    width, height = (_number(root, f"size/{side}", str(file), 0) for side in ("width", "height"))
    count = len(annotations.images)
    if (image := annotations.add_image(photo, width, height)) < count:
        raise InputError(f"{file} labels {photo}, as another XML file does.")
    for number, element in enumerate(root.iterfind("object"), 1):
        name = annotations.add_text(element.findtext("name", "").strip().replace("_", " "))
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        box = _box_of(element, f"{file}, object {number}")
        annotations.add_region(image, name, box, number, crowd=difficult)
    return image


def _add_listed_splits(annotations: Annotations, path: Path, images: dict[str, int]) -> None:
    """From ``ImageSets/Main``. What only ``trainval.txt`` lists is for training."""
    lists = _split_lists(path)
    images = {loose_name(name): image for name, image in images.items()} | images
    for name in sorted(lists, key=lambda name: name == "trainval"):
        listed = []
        for line in filter(None, map(str.strip, read_lines(lists[name]))):
            spellings = line, loose_name(line), loose_name(line).rpartition(".")[0]
            image = next((images[key] for key in spellings if key in images), None)
            if image is None:
                annotations.note("Images in ImageSets without an XML file", f"{line} ({name})")
            else:
                listed.append(image)
        if name == "trainval":
            taken = {image for split in annotations.splits.values() for image in split}
            listed = [image for image in listed if image not in taken]
        annotations.splits.setdefault(SPLIT_NAMES.get(name, "train"), []).extend(listed)
    if lists and not any(annotations.splits.values()):
        raise InputError(f"{path}: no line in ImageSets/Main is the name of an XML file.")


def read(path: Path, finder: ImageFinder) -> Annotations:
    annotations = Annotations(path, "Pascal VOC", "object", "corners", has_classes=True)
    images: dict[str, int] = {}
    for root, files in _parts(path).items():
        for name, file in progress(files, "Reading labels"):
            folders = _photo_folders(root, Path(name).parent, finder)
            images[name] = _add_file(annotations, file, folders, finder)
            if root.parent == path:
                annotations.splits.setdefault(SPLIT_NAMES[root.name], []).append(images[name])
    if path.is_dir():
        _add_listed_splits(annotations, path, images)
        photos = {image.path for image in annotations.images}
        for folder in sorted({photo.parent for photo in photos}):
            for photo in finder.images_in(folder):
                if photo not in photos:
                    annotations.note("Images without an XML file (not used)", photo)
    return annotations


READER = Reader(read, companions)


def photo_folder(position: int) -> str:
    return "JPEGImages"


def _add_texts(parent: Element, **texts: object) -> None:
    for tag, text in texts.items():
        SubElement(parent, tag).text = str(text)


def write(folder: Path, classes: Sequence[str], photos: Sequence[LabelledPhoto]) -> None:
    """CVAT's layout, whose ``labelmap.txt`` names the classes that VOC's twenty lack."""
    (folder / "Annotations").mkdir()
    for photo in photos:
        root = Element("annotation")
        _add_texts(root, folder=photo.path.parent.name, filename=photo.path.name)
        _add_texts(SubElement(root, "size"), width=photo.width, height=photo.height, depth=3)
        for label, (x1, y1, x2, y2) in photo.objects:
            element = SubElement(root, "object")
            _add_texts(element, name=classes[label], pose="Unspecified", truncated=0, difficult=0)
            _add_texts(SubElement(element, "bndbox"), xmin=x1 + 1, ymin=y1 + 1, xmax=x2, ymax=y2)
        ElementTree.indent(root)
        file = folder / "Annotations" / f"{photo.path.stem}.xml"
        file.write_text(ElementTree.tostring(root, "unicode") + "\n", encoding="utf-8")
    (folder / "ImageSets" / "Main").mkdir(parents=True)
    for name, lines in (
        ("ImageSets/Main/default.txt", [photo.path.stem for photo in photos]),
        ("labelmap.txt", [f"{name}:::" for name in classes]),
    ):
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
