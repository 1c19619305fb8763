"""Raw Visual Genome, versions 1.0 to 1.4."""

from pathlib import Path

import msgspec

from dbnet_mm.data.readers.annotations import Annotations, Id, Reader
from dbnet_mm.data.readers.finder import ImageFinder
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json
from dbnet_mm.utils.progress import progress


class _Region(msgspec.Struct, gc=False):
    x: float
    y: float
    width: float
    height: float
    phrase: str | None
    region_id: Id | None = None
    id: Id | None = None


class _Named(msgspec.Struct, kw_only=True, gc=False):
    id: Id | None = None
    image_id: Id | None = None

    def __post_init__(self) -> None:
        if self.id is None and self.image_id is None:
            raise ValueError("Object has neither `id` nor `image_id`")

    @property
    def key(self) -> int:
        return self.image_id if self.image_id is not None else self.id or 0


class _Entry(_Named, gc=False):
    regions: list[_Region] | None


class _Image(_Named, gc=False):
    width: float | None = None
    height: float | None = None


def companions(path: Path, finder: ImageFinder) -> list[Path]:
    """The file with the images' sizes, if there is one."""
    twin = path.with_name(path.name.replace("region_descriptions", "image_data"))
    options = [twin, *sorted(path.parent.glob("image_data*.json"))]
    return [option for option in options if option != path and option.is_file()][:1]


def read(path: Path, finder: ImageFinder) -> Annotations:
    annotations = Annotations(path, "Visual Genome", "region", "size", trust_pixels=True)
    entries = read_json(path, list[_Entry])
    recorded = {
        image.key: image
        for file in companions(path, finder)
        for image in read_json(file, list[_Image])
    }
    if not entries:
        raise InputError(f"{path}: the list of images is empty.")
    folders, count = finder.genome_folders(path), 0
    for position in progress(range(len(entries)), "Reading regions"):
        entry, entries[position] = entries[position], None  # frees memory as it goes
        size = recorded.get(entry.key) or _Image(id=entry.key)
        file = finder.by_id(entry.key, folders)
        image = annotations.add_image(file, size.width, size.height, entry.key)
        for r in entry.regions or ():
            count += 1
            box = r.x, r.y, r.x + r.width, r.y + r.height
            text = annotations.add_text(r.phrase or "")
            annotations.add_region(image, text, box, r.region_id or r.id or count)
    return annotations


READER = Reader(read, companions)
