"""Finding the image file that a record means."""

import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePath

from dbnet_mm.utils.images import IMAGE_SUFFIXES

_GENOME_FOLDERS = (
    *("images", "VG_100K", "VG_100K_2"),
    *("images/VG_100K", "images/VG_100K_2", "images2/VG_100K_2", "."),
)


def list_images(folder: Path) -> list[os.DirEntry]:
    if not os.path.isdir(folder):
        return []
    with os.scandir(folder) as entries:
        return [e for e in entries if os.path.splitext(e.name)[1].lower() in IMAGE_SUFFIXES]


def folders_under(root: Path) -> list[Path]:
    """``root`` and every folder in it, at any depth, except hidden ones."""
    found: dict[str, Path] = {}
    for folder, subfolders, _ in os.walk(root, followlinks=True):
        is_new = found.setdefault(os.path.realpath(folder), Path(folder)) == Path(folder)
        subfolders[:] = sorted(name for name in subfolders if is_new and not name.startswith("."))
    return list(found.values())


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """A folder's files with one of the suffixes, sorted, without hidden ones such as '._a.xml'."""
    names = sorted(os.listdir(folder)) if folder.is_dir() else []
    return [folder / n for n in names if n.lower().endswith(suffixes) and not n.startswith(".")]


def loose_name(name: str) -> str:
    """What a file's name keeps when it is typed again, or copied between systems."""
    return unicodedata.normalize("NFKC", name).lower()


def _tails(path: PurePath) -> list[str]:
    """'a/b/c.jpg' gives 'b/c.jpg' and 'c.jpg'."""
    return ["/".join(path.parts[start:]) for start in range(1, len(path.parts))]


class ImageFinder:
    """Looks for images, and remembers the folders that it looked in.

    Args:
        images: the image folder that the user named, if any. It replaces a format's usual places.
    """

    def __init__(self, images: Path | None = None) -> None:
        self.images = images
        self._listings: dict[Path, dict[str, str]] = {}
        self._stems: dict[tuple[Path, ...], dict[str, Path]] = {}
        self._unfound: dict[Path, tuple[str, Sequence[Path]]] = {}  # the name and the roots tried

    @property
    def folders(self) -> list[Path]:
        return list(self._listings)

    def _listing(self, folder: Path) -> dict[str, str]:
        """The folder's image files, under their exact and their loose names."""
        if folder not in self._listings:
            names = sorted(entry.name for entry in list_images(folder))
            self._listings[folder] = {loose_name(n): n for n in names} | {n: n for n in names}
        return self._listings[folder]

    def images_in(self, folder: Path) -> list[Path]:
        names = sorted(set(self._listing(folder).values()))
        return [folder / name for name in names if not name.startswith(".")]

    def roots_near(self, file: Path) -> list[Path]:
        """Where the images of a JSON annotation file may lie, in the order to try."""
        folder = file.parent
        subset = file.stem.rpartition("_")[2]  # 'val2017' of annotations/instances_val2017.json
        if self.images:
            return [self.images, self.images / subset, self.images / folder.name]
        above = folder.parent
        roots = [folder, folder / "images", folder / subset, above / "images", above / subset]
        roots += [folder / "images" / subset, above / "images" / subset]
        return [*roots, above] if folder.name.lower() == "annotations" else roots

    def _existing(self, name: str, roots: Sequence[Path]) -> Path | None:
        """An exact name wins; case and the form of accents may differ otherwise."""
        paths = []
        for root in roots:
            paths.append(path := Path(os.path.normpath(root / name)))
            listing = self._listing(path.parent)
            if found := listing.get(path.name) or listing.get(loose_name(path.name)):
                return path.with_name(found)
        return next(filter(os.path.isfile, paths), None)

    def by_name(self, name: str, roots: Sequence[Path]) -> Path:
        """The file ``name`` under one of ``roots`` or, if it is missing, where it was expected."""
        name = name.strip().replace("\\", "/")
        if found := self._existing(name, roots):
            return found
        expected = Path(os.path.normpath(roots[0] / name))
        self._unfound[expected] = name, roots
        return expected

    def by_stem(self, stem: str, folders: tuple[Path, ...]) -> Path | None:
        """The image of that name, with any suffix. The first that is not an empty file wins."""
        if folders not in self._stems:
            stems = self._stems[folders] = {}
            for path in (path for folder in folders for path in self.images_in(folder)):
                known = stems.get(path.stem)
                if known is None or not (known.is_file() and known.stat().st_size):
                    stems[path.stem] = path
        return self._stems[folders].get(stem)

    def genome_folders(self, file: Path) -> tuple[Path, ...]:
        """Visual Genome's images are in one merged folder, or in the two as downloaded."""
        return tuple((self.images or file.parent) / name for name in _GENOME_FOLDERS)

    def by_id(self, image_id: int, folders: tuple[Path, ...]) -> Path:
        """Visual Genome's ``<id>.jpg`` or, if it is missing, where it was expected."""
        return self.by_stem(str(image_id), folders) or folders[0] / f"{image_id}.jpg"

    def find_moved(self, paths: Sequence[Path]) -> dict[Path, Path]:
        """New places for the missing ones among a source's images.

        Labelling tools record paths on their own server. The end of such a path is trusted if no
        other record ends the same way, and it leads to one file only.
        """
        if not self._unfound:
            return {}
        endings = Counter(loose_name(tail) for path in paths for tail in _tails(path))
        moved = {}
        for expected, (name, roots) in self._unfound.items():
            for tail in _tails(PurePath(name)):
                found = {self._existing(tail, [root]) for root in roots} - {None}
                if endings[loose_name(tail)] == 1 and len(found) == 1 and (file := found.pop()):
                    moved[expected] = file
                    break
        return moved
