"""From what the user names, a folder or a file, to the files to read and their reader."""

import re
from dataclasses import dataclass
from pathlib import Path

from dbnet_mm.data.readers import coco, odvg, protocol, visual_genome
from dbnet_mm.data.readers.annotations import SPLITS, Reader
from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import PathLike

SPLIT_FILES = ("densecap_splits.json", "subset_splits.json", "splits.json")

_LAYOUT = """For Visual Genome, lay out the folder like this:
  region_descriptions.json, image_data.json   unzipped from the downloads of the same names
  VG_100K/, VG_100K_2/                        from images.zip and images2.zip (or one images/)
  densecap_splits.json                        the paper's split (optional)
Downloads: https://homes.cs.washington.edu/~ranjay/visualgenome/api.html
Split:     https://github.com/jcjohnson/densecap/tree/master/info
Name another folder, or an ODVG, COCO or MDETR annotation file, with --data."""


@dataclass(frozen=True)
class Source:
    annotation_file: Path
    reader: Reader
    image_roots: tuple[Path, ...]
    split_file: Path | None

    @property
    def files(self) -> list[Path]:
        """Every file but the images whose change outdates the table."""
        files = [self.annotation_file, *self.reader.companions(self.annotation_file)]
        return [*files, self.split_file] if self.split_file else files

    def finder(self) -> ImageFinder:
        return ImageFinder(list(self.image_roots))


def _annotation_file(folder: Path) -> Path:
    known = [
        *(protocol.split_file(folder, split) for split in SPLITS),
        folder / protocol.UNSPLIT_FILE,
        *sorted(folder.glob("region_descriptions*.json")),
    ]
    if found := next(filter(Path.is_file, known), None):
        return found
    options = sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() in (".json", ".jsonl")
        and file.name not in SPLIT_FILES
        and not file.name.startswith((".", "image_data"))
        and not file.name.endswith("label_map.json")
    )
    if len(options) > 1:
        names = ", ".join(file.name for file in options)
        raise InputError(f"{folder} has several annotation files ({names}). Name one of them.")
    if not options:
        raise InputError(f"{folder} has no annotation file. {_LAYOUT}")
    return options[0]


def _reader(file: Path) -> Reader:
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        head = stream.read(1 << 16).lstrip()
    if not head:
        raise InputError(f"{file} is empty.")
    if file.suffix.lower() == ".jsonl":
        return odvg.READER
    if head.startswith("["):
        return visual_genome.READER
    if re.search(r'"(im2rid|rid2r|tid2p)"\s*:', head):
        return protocol.READER
    if re.search(r'"filename"\s*:', head) and not re.search(r'"(images|annotations)"\s*:', head):
        return odvg.READER
    return coco.READER


def resolve_source(
    source: PathLike, images: PathLike | None = None, split_file: PathLike | None = None
) -> Source:
    path = Path(source).expanduser().absolute()
    if not path.exists():
        raise InputError(f"The dataset {source} does not exist. {_LAYOUT}")
    file = _annotation_file(path.resolve()) if path.is_dir() else path.parent.resolve() / path.name
    folder, reader = file.parent, _reader(file)
    if images is None:
        # The last two are COCO's layout: annotations/instances_val2017.json beside val2017/.
        subset = file.stem.rpartition("_")[2]
        roots = [folder, folder / "images", folder / subset]
        roots += [folder.parent / "images", folder.parent / subset]
    elif Path(images).expanduser().is_dir():
        roots = [Path(images).expanduser().resolve()]
    else:
        raise InputError(f"The image folder {images} does not exist.")
    if split_file is None:
        split = next(filter(Path.is_file, (folder / name for name in SPLIT_FILES)), None)
    elif not (split := Path(split_file).expanduser().resolve()).is_file():
        raise InputError(f"The split file {split_file} does not exist.")
    return Source(file, reader, tuple(roots), split)
