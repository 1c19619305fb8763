"""Searching a photo collection by phrase: step 1 is stored, and a query is steps 2 and 3."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TypedDict

import numpy as np
from mmengine.dist import all_gather_object, broadcast_object_list, get_dist_info
from scipy.special import expit

from dbnet_mm.inference.inferencer import PhraseInferencer
from dbnet_mm.inference.inputs import images_in
from dbnet_mm.utils.errors import InputError, require_extra
from dbnet_mm.utils.files import PathLike, sole_use_of
from dbnet_mm.utils.images import ImageError, read_image
from dbnet_mm.utils.prefetch import prefetch
from dbnet_mm.utils.progress import progress

DEFAULT_REGIONS = 88  # under 100 KB a photo with the default model
_PHOTOS_PER_COMMIT = 64

Todo = list[tuple[str, str]]  # path and stamp


class Hit(TypedDict):
    image: str
    box: list[float]
    score: float


@dataclass
class Update:
    added: int = 0  # new or changed
    removed: int = 0
    unchanged: int = 0
    unreadable: list[str] = field(default_factory=list)
    # Folders that look unmounted, and how many of their photos were kept.
    offline: dict[str, int] = field(default_factory=dict)


def _stamp(path: Path) -> str:
    try:
        stat = path.stat()
    except OSError:
        return ""  # reading it will say why
    return f"{stat.st_size}:{stat.st_mtime_ns}"


def _offline_folder(photo: Path) -> Path | None:
    """An empty mount point or a dangling link above a photo that has vanished."""
    nearest = next(parent for parent in photo.parents if os.path.lexists(parent))
    is_offline = not nearest.exists() or (nearest.is_dir() and not any(nearest.iterdir()))
    return nearest if is_offline else None


class PhraseIndex:
    """A searchable index of photos, kept in ``folder``.

    Args:
        folder: made by the first :meth:`update`.
        model: as for ``PhraseInferencer``, or an inferencer. An index remembers its model, and
            refuses any other.
        regions: how many of each photo's regions a new index keeps, by objectness.
        device, precision: as for ``PhraseInferencer``.
    """

    def __init__(
        self,
        folder: PathLike,
        model: PathLike | PhraseInferencer | None = None,
        regions: int | None = None,
        device: str | None = None,
        precision: str = "auto",
    ) -> None:
        require_extra("faiss", "search")
        from dbnet_mm.search.store import IndexStore

        self.folder, self._store = Path(folder), IndexStore(Path(folder))
        known = self._store.settings() if self._store.exists() else {}
        if not isinstance(model, PhraseInferencer):
            model = PhraseInferencer(model or known.get("model"), device, precision)
        self.inferencer, stored = model, model.stored
        self.regions = regions or known.get("regions", DEFAULT_REGIONS)
        name = os.path.abspath(stored.name) if os.path.exists(stored.name) else stored.name
        self._settings = {
            "model": name,
            "fingerprint": stored.fingerprint(),
            "regions": self.regions,
        }
        self._check_settings()

    def _check_settings(self) -> None:
        known = self._store.settings() if self._store.exists() else self._settings
        if known["fingerprint"] != self._settings["fingerprint"]:
            raise InputError(
                f"{self.folder} was built with the weights that {known['model']} had then, and "
                f"{self._settings['model']} has others. Use that model, or a new index folder."
            )
        if known["regions"] != self.regions:
            raise InputError(
                f"{self.folder} keeps {known['regions']} regions a photo, not {self.regions}."
            )

    def _plan(self, root: Path, prune: bool) -> tuple[Todo, Update]:
        """Removes what is gone or changed, and returns what is to encode."""
        present = {str(path): _stamp(path) for path in images_in(root)} if root.is_dir() else {}
        if not present and not prune:
            state = "has no images" if root.is_dir() else "is not a folder"
            raise InputError(
                f"{root} {state}, so the index is unchanged. If its photos are gone for good, "
                "add --prune."
            )
        if not self._store.exists():
            self._store.create(self._settings)
        self._check_settings()
        known = {p: s for p, s in self._store.stamps().items() if Path(p).is_relative_to(root)}
        todo = [(path, stamp) for path, stamp in present.items() if known.get(path) != stamp]
        update, gone = Update(unchanged=len(present) - len(todo)), set()
        for path in known.keys() - present.keys():
            if not prune and (folder := _offline_folder(Path(path))):
                update.offline[str(folder)] = update.offline.get(str(folder), 0) + 1
            else:
                gone.add(path)
        update.removed = len(gone)
        self._store.remove(gone | {path for path, _ in todo if path in known})
        return todo, update

    def _encode(self, todo: Todo) -> Iterator[tuple[np.ndarray, np.ndarray] | ImageError]:
        """Each photo's best boxes and their features."""
        size = self.inferencer.batch_size
        loaded = iter(
            progress(prefetch(read_image, (p for p, _ in todo), 2 * size), "Indexing", len(todo))
        )
        while batch := list(islice(loaded, size)):
            good = [pixels for pixels in batch if not isinstance(pixels, ImageError)]
            encoded = zip(*self.inferencer.encode_pixels(good), strict=True) if good else iter(())
            for pixels in batch:
                if isinstance(pixels, ImageError):
                    yield pixels
                    continue
                *columns, valid = next(encoded)
                boxes, features = (c[valid][: self.regions].float().cpu().numpy() for c in columns)
                yield boxes, features

    def update(self, photos: PathLike, prune: bool = False) -> Update:
        """Bring the index up to date with a folder, recursively. Other folders' photos stay.

        Photos in a folder that is now empty or a dangling link are kept, since it may only be
        unmounted; ``prune`` removes them. In a process group the ranks share the work.
        """
        from dbnet_mm.search.store import Photo

        rank, ranks = get_dist_info()
        if self.folder.is_dir() and not self._store.exists() and any(self.folder.glob("[!.]*")):
            raise InputError(f"{self.folder} is neither empty nor an index. Name a new folder.")
        with sole_use_of(self.folder, rank == 0):
            plan: list = [
                self._plan(Path(photos).expanduser().resolve(), prune) if rank == 0 else None
            ]
            broadcast_object_list(plan)
            todo, update = plan[0]
            mine = todo[rank::ranks]
            outcomes = zip(mine, self._encode(mine), strict=True)
            for _ in range(0, len(todo), _PHOTOS_PER_COMMIT * ranks):
                entries, features, errors = [], [], []
                for (path, stamp), outcome in islice(outcomes, _PHOTOS_PER_COMMIT):
                    if isinstance(outcome, ImageError):
                        errors.append(str(outcome))
                    else:
                        entries.append(Photo(path, stamp, outcome[0]))
                        features.append(outcome[1])
                written = self._store.write_segment(entries, features) if entries else None
                segments = list(filter(None, all_gather_object(written)))
                update.unreadable += sorted(sum(all_gather_object(errors), []))
                update.added += sum(len(segment.photos) for segment in segments)
                if rank == 0:  # one writer, since SQLite's locks do not hold across machines
                    self._store.commit(segments)
            if rank == 0:
                self._store.tidy()
        return update

    def search(self, phrase: str, top_k: int = 10, threshold: float = 0.0) -> list[Hit]:
        """The best ``top_k`` photos, each with its best box. The search is exact."""
        if not self._store.exists():
            raise InputError(f"{self.folder} is not an index. Make one with `dbnet-mm index`.")
        weights, bias = (
            t[0].float().cpu().numpy() for t in self.inferencer.encode_phrases([phrase])
        )
        hits = [
            Hit(image=path, box=box, score=float(expit(product + bias)))
            for product, path, box in self._store.search(weights, top_k)
        ]
        return [hit for hit in hits if hit["score"] >= threshold]
