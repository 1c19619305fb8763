"""Finding the image file that a record means."""

import os
import unicodedata
from pathlib import Path

from dbnet_mm.utils.images import IMAGE_SUFFIXES

_GENOME_FOLDERS = (
    *("images", "VG_100K", "VG_100K_2"),
    *("images/VG_100K", "images/VG_100K_2", "images2/VG_100K_2", "."),
)


def list_images(folder: Path) -> list[os.DirEntry]:
    if not folder.is_dir():
        return []
    with os.scandir(folder) as entries:
        return [e for e in entries if os.path.splitext(e.name)[1].lower() in IMAGE_SUFFIXES]


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


class ImageFinder:
    """Looks under ``roots`` in order, and remembers the folders that it looked in.

    A missing image gets the path where it was expected.
    """

    def __init__(self, roots: list[Path]) -> None:
        self.roots = roots
        self._listings: dict[Path, dict[str, str]] = {}
        self._by_stem: dict[str, Path] | None = None

    @property
    def folders(self) -> list[Path]:
        return list(self._listings)

    def _listing(self, folder: Path) -> dict[str, str]:
        if folder not in self._listings:
            names = sorted(entry.name for entry in list_images(folder))
            self._listings[folder] = {_loose(n): n for n in names} | {n: n for n in names}
        return self._listings[folder]

    def by_name(self, name: str) -> Path:
        """An exact name wins; case and the form of accents may differ otherwise."""
        name = name.strip().replace("\\", "/")
        paths = [Path(os.path.normpath(root / name)) for root in self.roots]
        for path in paths:
            listing = self._listing(path.parent)
            if found := listing.get(path.name) or listing.get(_loose(path.name)):
                return path.with_name(found)
        return next(filter(Path.is_file, paths), paths[0])

    def by_id(self, image_id: int) -> Path:
        """Visual Genome's ``<id>.jpg``, in one merged folder or in the two as downloaded."""
        if self._by_stem is None:
            self._by_stem = {}
            for folder in (self.roots[0] / name for name in _GENOME_FOLDERS):
                for name in set(self._listing(folder).values()):
                    stem = name.rpartition(".")[0]
                    known = self._by_stem.get(stem)
                    if known is None or known.stat().st_size == 0:
                        self._by_stem[stem] = folder / name
        return self._by_stem.get(str(image_id)) or self.roots[0] / "images" / f"{image_id}.jpg"
