"""YOLO: a text file of labels for each photo, and the class names in ``data.yaml`` or a list.

A label is a class index and then ``x y width height`` about the box's centre, or the points of a
polygon. All numbers are fractions of the photo's size.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dbnet_mm.data.readers.annotations import (
    SPLIT_NAMES,
    SPLITS,
    Annotations,
    Box,
    LabelledPhoto,
    Reader,
    class_names,
    split_named,
)
from dbnet_mm.data.readers.finder import ImageFinder, files_in, folders_under
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_lines
from dbnet_mm.utils.progress import progress

YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_NOT_LABELS = re.compile(rf"classes|readme.*|trainval|{'|'.join(SPLIT_NAMES)}", re.IGNORECASE)
_MARGIN = 0.5  # how far a number may lie outside 0 to 1: a rotated box can leave the photo
_VAL_EVERY = 10


class _TextLoader(yaml.BaseLoader):
    """Keeps every value as text, so that a class 'no' or '007' keeps its name."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            keys = [key.value for key, _ in node.value]
            raise yaml.YAMLError(f"the key {max(keys, key=keys.count)} stands twice")
        return mapping


@dataclass
class _Layout:
    """The files of one dataset."""

    names_file: Path
    settings: dict[str, Any]  # the YAML file's content, or just the names
    photos: dict[str, list[Path]] = field(default_factory=dict)  # by split; '' if there is none
    labels: dict[Path, Path] = field(default_factory=dict)  # of the photos that have a label file
    lists: list[Path] = field(default_factory=list)  # text files that list a split's photos
    unfound: list[str] = field(default_factory=list)  # entries of the YAML file that lead nowhere


def _names_file_in(folder: Path) -> Path | None:
    settings = [
        file
        for file in files_in(folder, *YAML_SUFFIXES)
        if re.search(rb"""\b(names|nc)["']?\s*:""", file.read_bytes())
    ]
    if len(settings) > 1 and folder / "data.yaml" not in settings:
        names = ", ".join(file.name for file in settings)
        raise InputError(f"{folder} has several YOLO files ({names}). Name one of them.")
    if settings:
        return folder / "data.yaml" if len(settings) > 1 else settings[0]
    places = (folder / part / name for part in (".", "labels", "train") for name in _NAME_LISTS)
    return next(filter(Path.is_file, places), None)


def find(folder: Path) -> Path | None:
    """What to read if ``folder`` is a YOLO dataset, or one split's folder in such a dataset."""
    if file := _names_file_in(folder):
        return file if file.suffix.lower() in YAML_SUFFIXES else folder
    if (folder / "labels").is_dir() and (folder / "images").is_dir():
        if split_named(folder.name) and _names_file_in(folder.parent):
            return folder
        if any((folder / "labels").rglob("*.txt")):
            raise InputError(
                f"{folder} has YOLO labels but no class names. Add data.yaml with "
                "`names: [cat, dog]`, or classes.txt with one name a line."
            )
    return None


def _read_settings(file: Path) -> dict[str, Any]:
    text = "\n".join(read_lines(file))
    if file.suffix.lower() not in YAML_SUFFIXES:
        return {"names": [line.strip() for line in text.rstrip().split("\n")]}
    try:
        settings = yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f"{file}, line {mark.line + 1}" if mark else file
        raise InputError(f"{place}: not valid YAML ({cause})") from None
    if not isinstance(settings, dict):
        raise InputError(f"{file}: expected the keys train, val and names.")
    return {key: value for key, value in settings.items() if value not in ("", "null", "~")}


def _class_names(layout: _Layout) -> dict[str, str]:
    names, file = layout.settings.get("names"), layout.names_file
    pairs = list(enumerate(names)) if isinstance(names, list) else []
    pairs = list(names.items()) if isinstance(names, dict) else pairs
    if not pairs or not all(isinstance(name, str) for _, name in pairs):
        raise InputError(f"{file}: `names` must list the classes, as in `names: [cat, dog]`.")
    if (count := layout.settings.get("nc", str(len(pairs)))) != str(len(pairs)):
        raise InputError(f"{file}: `nc` is {count}, but `names` has {len(pairs)} classes.")
    return class_names(pairs, file)


def _resolve(entry: str, layout: _Layout) -> Path | None:
    """Where a path in the YAML file leads. Exports often keep paths that held elsewhere."""
    root, entry = layout.names_file.parent, entry.replace("\\", "/")
    base = root / os.path.expanduser(str(layout.settings.get("path", ".")))
    parts = Path(entry).parts
    # Roboflow writes ../train/images for a folder beside the file; the one above may be another's.
    options = [root.joinpath(*parts[1:])] if parts[:1] == ("..",) else []
    options += [base / os.path.expanduser(entry), root / entry]
    tails = (parts[start:] for start in range(1, len(parts)))
    options += [root.joinpath(*tail) for tail in tails if tail != ("images",)]
    return next((Path(os.path.normpath(path)) for path in options if os.path.exists(path)), None)


def _photos_under(folder: Path, finder: ImageFinder) -> list[Path]:
    return [photo for part in folders_under(folder) for photo in finder.images_in(part)]


def _listed_photos(layout: _Layout, split: str, finder: ImageFinder) -> list[Path]:
    """The photos that the YAML file gives for a split: folders, or text files of paths."""
    keys = [key for key in layout.settings if SPLIT_NAMES.get(key) == split]
    photos = []
    for value in map(layout.settings.get, keys):
        for entry in map(str, value if isinstance(value, list) else [value]):
            if (place := _resolve(entry, layout)) is None:
                layout.unfound.append(f"{split}: {entry}")
            elif place.is_dir():
                photos += _photos_under(place, finder)
            else:
                layout.lists.append(place)
                roots = [place.parent, layout.names_file.parent]
                photos += [finder.by_name(n, roots) for n in read_lines(place) if n.strip()]
    moved = finder.find_moved(photos)
    return [moved.get(photo, photo) for photo in photos]


def _usual_photos(root: Path, split: str, finder: ImageFinder) -> list[Path]:
    """The photos in a split's usual folder: Roboflow's, Ultralytics' or Darknet's."""
    for name in (name for name, meaning in SPLIT_NAMES.items() if meaning == split):
        for folder in (f"{name}/images", f"images/{name}", f"obj_{name}_data", name):
            if photos := _photos_under(root / folder, finder):
                return photos
    return []


def _label_places(photo: Path) -> list[Path]:
    """Ultralytics' place, with 'labels' for the last 'images' in the path, and then Darknet's."""
    beside = photo.with_suffix(".txt")
    for folder in photo.parents:
        if folder.name == "images":
            return [folder.with_name("labels") / beside.relative_to(folder), beside]
    return [beside]


def _label_files(folder: Path) -> list[Path]:
    return [file for file in files_in(folder, ".txt") if not _NOT_LABELS.fullmatch(file.stem)]


def _pair_by_name(layout: _Layout, root: Path, images: Path, finder: ImageFinder) -> None:
    """For photos that are kept apart from the labels. The labels' folders give the splits."""
    labels: dict[str, Path] = {}
    for file in (file for folder in folders_under(root) for file in _label_files(folder)):
        if labels.setdefault(file.stem, file) != file:
            raise InputError(f"{labels[file.stem]} and {file} would label the same photo.")
    paired: dict[str, Path] = {}
    for photo in _photos_under(images, finder):
        folder = photo.parent.relative_to(images)
        if label := labels.get(photo.stem):
            if paired.setdefault(photo.stem, photo) != photo:
                raise InputError(f"{label} could label both {paired[photo.stem]} and {photo}.")
            layout.labels[photo], folder = label, label.parent.relative_to(root)
        layout.photos.setdefault(split_named(str(folder)) or "train", []).append(photo)


def _find_layout(path: Path, finder: ImageFinder) -> _Layout:
    """``path`` is a YAML file, or a folder for which ``find`` saw a file of names."""
    root, names_file = path.parent, path
    if path.is_dir():
        root, names_file = path, _names_file_in(path) or _names_file_in(path.parent) or path
    layout = _Layout(names_file, _read_settings(names_file))
    if finder.images:
        _pair_by_name(layout, root, finder.images, finder)
        return layout
    for split in SPLITS:
        listed = _listed_photos(layout, split, finder) if path == names_file else []
        if photos := listed or _usual_photos(root, split, finder):
            layout.photos[split] = photos
    if not layout.photos:
        # Where photos lie beside their labels, a folder without labels is no part of the dataset.
        folders = folders_under(root / "images") or filter(_label_files, folders_under(root))
        layout.photos[""] = [photo for folder in folders for photo in finder.images_in(folder)]
    for photo in (photo for photos in layout.photos.values() for photo in photos):
        if label := next(filter(os.path.isfile, _label_places(photo)), None):
            layout.labels[photo] = label
    return layout


def companions(path: Path, finder: ImageFinder) -> list[Path]:
    layout = _find_layout(path, finder)
    return [layout.names_file, *layout.lists, *layout.labels.values()]


def _parse_label(line: str, has_keypoints: bool, place: str) -> tuple[int, Box]:
    """A line's class index, and its box in fractions."""
    try:
        label, *values = map(float, line.split())
    except ValueError:
        label, values = -1.0, []
    # A fifth number is a score or a track's id.
    if has_keypoints or len(values) == 5:
        values = values[:4]
    if len(values) < 4 or len(values) % 2 or label < 0 or not label.is_integer():
        raise InputError(
            f"{place}: expected a class index, then x, y, width and height or a polygon's points, "
            f"with spaces between them. Found {line.strip()[:80]!r}."
        )
    if not all(-_MARGIN <= value <= 1 + _MARGIN for value in values):
        raise InputError(
            f"{place}: the numbers must be fractions of the photo's size, from 0 to 1. "
            f"Found {line.strip()[:80]!r}."
        )
    if len(values) == 4:
        x, y, width, height = values
        return int(label), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    xs, ys = values[::2], values[1::2]
    return int(label), (min(xs), min(ys), max(xs), max(ys))


def _add_labels(
    annotations: Annotations, image: int, file: Path, names: dict[str, str], has_keypoints: bool
) -> None:
    for number, line in enumerate(read_lines(file), 1):
        if line.strip():
            place = f"{file}, line {number}"
            label, box = _parse_label(line, has_keypoints, place)
            if not names.get(str(label)):
                raise InputError(f"{place}: class {label} has no name. The first class is 0.")
            annotations.add_region(image, annotations.add_text(names[str(label)]), box, number)


def _is_unlabelled(photos: list[Path], layout: _Layout) -> bool:
    """Whether a split's labels are withheld, as a contest's test labels are."""
    if any(photo in layout.labels for photo in photos):
        return False
    places = _label_places(photos[0])
    return len(places) == 1 or not places[0].parent.is_dir()


def read(path: Path, finder: ImageFinder) -> Annotations:
    annotations = Annotations(path, "YOLO", "line", "centre", relative=True, has_classes=True)
    layout = _find_layout(path, finder)
    names, has_keypoints = _class_names(layout), "kpt_shape" in layout.settings
    if not layout.labels:
        raise InputError(
            f"{path}: found no photo with a label file. The labels of "
            "images/a.jpg belong in labels/a.txt. If the photos are elsewhere, use --images."
        )
    for split, photos in layout.photos.items():
        if _is_unlabelled(photos, layout):
            for photo in photos:
                annotations.note(f"Images of a {split} split without labels (not used)", photo)
            continue
        for photo in progress(photos, "Reading labels"):
            count = len(annotations.images)
            image = annotations.add_image(photo)
            annotations.splits.setdefault(split or "train", []).append(image)
            if image == count and photo in layout.labels:
                _add_labels(annotations, image, layout.labels[photo], names, has_keypoints)

    for entry in layout.unfound:
        annotations.note(f"Paths in {layout.names_file.name} that do not exist", entry)
    used = {*layout.labels.values(), *layout.lists}
    for folder in sorted({file.parent for file in layout.labels.values()}):
        for file in _label_files(folder):
            if file not in used:
                annotations.note("Label files without an image in any split (not used)", file)
    return annotations


READER = Reader(read, companions)


def photo_folder(position: int) -> str:
    """Ultralytics needs a val split, so every tenth photo goes there, from the second on."""
    return "images/val" if position % _VAL_EVERY == 1 else "images/train"


def write(folder: Path, classes: Sequence[str], photos: Sequence[LabelledPhoto]) -> None:
    """Ultralytics' layout. Without a ``path`` key, its paths start at the YAML file."""
    for photo in photos:
        lines = []
        for label, (x1, y1, x2, y2) in photo.objects:
            x, y = (x1 + x2) / 2 / photo.width, (y1 + y2) / 2 / photo.height
            width, height = (x2 - x1) / photo.width, (y2 - y1) / photo.height
            lines.append(f"{label} {x:.8f} {y:.8f} {width:.8f} {height:.8f}\n")
        file = _label_places(photo.path)[0]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(lines))
    settings = {
        "train": photo_folder(0),
        "val": photo_folder(1 if len(photos) > 1 else 0),
        "names": dict(enumerate(classes)),
    }
    text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    (folder / "data.yaml").write_text(text, encoding="utf-8")
