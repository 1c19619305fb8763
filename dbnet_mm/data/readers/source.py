"""From what the user names, a folder or a file, to the files to read and their reader."""

import re
from dataclasses import dataclass
from pathlib import Path

from dbnet_mm.data.readers import coco, odvg, protocol, visual_genome, voc, yolo
from dbnet_mm.data.readers.annotations import SPLIT_NAMES, SPLITS, Annotations, Reader, split_named
from dbnet_mm.data.readers.finder import ImageFinder, files_in
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike

SPLIT_FILES = ("densecap_splits.json", "subset_splits.json", "splits.json")

_FORMATS = """--data takes a folder or a file in one of these formats:
  COCO, LVIS, MDETR   a JSON file, alone, in annotations/, or in train/, valid/ and test/
  YOLO                data.yaml or classes.txt, with images/ and labels/
  Pascal VOC          an XML file for each image, in Annotations/ or beside the image
  ODVG                a JSON Lines file
  Visual Genome       region_descriptions.json, or the DBNet authors' files"""

_GENOME_LAYOUT = """For Visual Genome, lay out the folder like this:
  region_descriptions.json, image_data.json   unzipped from the downloads of the same names
  VG_100K/, VG_100K_2/                        from images.zip and images2.zip (or one images/)
  densecap_splits.json                        the paper's split (optional)
Downloads: https://homes.cs.washington.edu/~ranjay/visualgenome/api.html
Split:     https://github.com/jcjohnson/densecap/tree/master/info
Name other data with --data."""

_Parts = dict[str, tuple[Reader, Path]]  # by split; '' where one reader reads the whole source


@dataclass(frozen=True)
class Source:
    path: Path  # the annotation file, or the folder of a source that has many
    parts: _Parts
    images: Path | None
    split_file: Path | None

    @property
    def phrases_are_final(self) -> bool:
        return any(reader.phrases_are_final for reader, _ in self.parts.values())

    def files(self) -> list[Path]:
        """Every file but the images whose change outdates the table."""
        files = []
        for reader, path in self.parts.values():
            files += [path] if path.is_file() else []
            files += reader.companions(path, ImageFinder(self.images))
        return [*files, self.split_file] if self.split_file else files

    def read(self, finder: ImageFinder) -> Annotations:
        parts = {split: reader.read(path, finder) for split, (reader, path) in self.parts.items()}
        annotations = parts[""] if "" in parts else Annotations.join(self.path, parts)
        moved = finder.find_moved([image.path for image in annotations.images])
        for image in annotations.images:
            if image.path in moved:
                image.path = moved[image.path]
                annotations.note("Images found by name, not at their recorded path", image.path)
        return annotations


def _head(file: Path) -> str:
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(1 << 16).lstrip()


def _has_key(head: str, keys: str) -> bool:
    return re.search(rf'"({keys})"\s*:', head) is not None


def _recognize(file: Path) -> Reader | None:
    """Recognize a file by how it starts."""
    head, suffix = _head(file), file.suffix.lower()
    if not head:
        raise InputError(f"{file} is empty.")
    if suffix in yolo.YAML_SUFFIXES:
        return yolo.READER
    if suffix == ".xml":
        return voc.READER if voc.is_voc_file(file) else None
    if suffix in (".json", ".jsonl") and "\0" in head:
        raise InputError(f"{file}: not UTF-8 text. Save it as UTF-8.")
    if suffix == ".jsonl":
        return odvg.READER
    if head.startswith("["):
        is_genome = _has_key(head, "regions") or "region_descriptions" in file.name
        return visual_genome.READER if is_genome else None
    if _has_key(head, "im2rid|rid2r|tid2p"):
        return protocol.READER
    if _has_key(head, "images|annotations"):
        return coco.READER
    if _has_key(head, "filename"):
        return odvg.READER
    # A list of a thousand categories can fill the head.
    return coco.READER if _has_key(head, "categories|licenses") and len(head) > 1 << 15 else None


def _reader(file: Path) -> Reader:
    if (reader := _recognize(file)) is None:
        raise InputError(f"{file} is in no format that can be read. {_FORMATS}")
    return reader


def _json_files(folder: Path) -> list[Path]:
    """The annotation files in a folder. COCO's captions and keypoints give way to its instances."""
    files = [
        file
        for file in files_in(folder, ".json", ".jsonl")
        if file.name not in SPLIT_FILES
        and not file.name.startswith("image_data")
        and not file.name.endswith("label_map.json")
        and file.is_file()
        and _recognize(file)
        and (file.suffix.lower() == ".json" or _has_key(_head(file), "filename"))
    ]
    others = ("captions_", "person_keypoints_", "image_info_", "panoptic_", "stuff_", "labels_")
    if any(file.name.startswith("instances_") for file in files):
        return [file for file in files if not file.name.startswith(others)]
    return files


def _json_parts(folder: Path, files: list[Path]) -> _Parts:
    """Several files make one source if each is named after another split."""
    parts: _Parts = {}
    for file in files:
        split = split_named(str(file.relative_to(folder))) if len(files) > 1 else ""
        if split is None or split in parts:
            names = ", ".join(str(file.relative_to(folder)) for file in files[:10])
            raise InputError(f"{folder} has several annotation files ({names}). Name one of them.")
        parts[split] = _reader(file), file
    return parts


def _folder_parts(folder: Path) -> _Parts:
    known = [
        *(protocol.split_file(folder, split) for split in SPLITS),
        folder / protocol.UNSPLIT_FILE,
        *sorted(folder.glob("region_descriptions*.json")),
    ]
    if files := list(filter(Path.is_file, known))[:1] or _json_files(folder):
        return _json_parts(folder, files)
    in_splits = [file for name in SPLIT_NAMES for file in _json_files(folder / name)]
    if files := _json_files(folder / "annotations") or in_splits:
        return _json_parts(folder, files)
    for module in (voc, yolo):
        if path := module.find(folder):
            return {"": (module.READER, path)}
    raise InputError(f"{folder} has no annotations that can be read. {_FORMATS}")


def resolve_source(
    source: PathLike, images: PathLike | None = None, split_file: PathLike | None = None
) -> Source:
    path = Path(source).expanduser().absolute()
    if not path.exists():
        advice = _GENOME_LAYOUT if "genome" in path.name.lower() else _FORMATS
        raise InputError(f"The dataset {source} does not exist. {advice}")
    if path.is_dir():
        folder = path.resolve()
        parts = _folder_parts(folder)
    else:
        folder = path.parent.resolve()
        parts = {"": (_reader(path), folder / path.name)}

    image_folder = None if images is None else Path(images).expanduser().resolve()
    if image_folder and not image_folder.is_dir():
        raise InputError(f"The image folder {images} does not exist.")
    path = parts[""][1] if "" in parts else folder
    if split_file is None:
        places = (folder, path if path.is_dir() else path.parent)
        options = (place / name for place in places for name in SPLIT_FILES)
        split = next(filter(Path.is_file, options), None)
    elif not (split := Path(split_file).expanduser().resolve()).is_file():
        raise InputError(f"The split file {split_file} does not exist.")
    return Source(path, parts, image_folder, split)
