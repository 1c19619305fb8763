"""Searching a photo collection: step 1 is stored, and a query is steps 2 and 3.

Shapes: R regions, D channels of the model, P channels as stored.
"""

import heapq
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np
import torch
from mmengine.dist import all_gather_object, broadcast_object_list, get_dist_info
from scipy.special import expit
from torch import Tensor

from dbnet_mm.inference import inputs, tiling
from dbnet_mm.inference.batches import map_batches
from dbnet_mm.inference.examples import Example, classifier_from_examples, find_example
from dbnet_mm.inference.folders import FURTHER_PAGES, images_in
from dbnet_mm.inference.inferencer import PhraseInferencer
from dbnet_mm.inference.inputs import ImageLike
from dbnet_mm.inference.options import Globs, Options, patterns
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.search.planning import FileState, Plan, digest_of, plan_update, stamp_of
from dbnet_mm.utils.errors import InputError, require_extra
from dbnet_mm.utils.files import PathLike, sole_use_of
from dbnet_mm.utils.images import ImageError, Photo, decoding
from dbnet_mm.utils.progress import progress

if TYPE_CHECKING:
    from dbnet_mm.search.store import Batch, Candidate

DEFAULT_HITS = 10
_BYTES_PER_PHOTO = 97_200  # of features; with its boxes and its entry, a photo stays under 100 KB
_FEWEST_REGIONS, _MOST_REGIONS = 64, 88
_PHOTOS_PER_COMMIT = 64
_BACKGROUND_PHOTOS = 200
_QUERY_ROUNDING = 0.05  # how far the scan's products may be from the exact ones


class Hit(TypedDict):
    image: str
    box: list[float]
    score: float


@dataclass
class Update:
    added: int = 0  # new or changed
    removed: int = 0
    unchanged: int = 0
    moved: int = 0  # found under another path, and not encoded again
    repaired: int = 0  # stored in format 1, and encoded again
    unreadable: list[str] = field(default_factory=list)
    # Folders that look unmounted, and how many of their photos were kept.
    offline: dict[str, int] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    exclude: list[str] = field(default_factory=list)  # the patterns in force


class _Encoded(NamedTuple):
    path: str
    digest: str
    pages: int
    boxes: np.ndarray  # (R, 4)
    features: np.ndarray  # (R, D)


def _globs_in_force(earlier: list[str], given: Globs | None) -> list[str]:
    """New globs are added, so that nothing excluded comes back unasked. An empty one clears."""
    if given is None:
        return earlier
    return list(dict.fromkeys([*earlier, *patterns(given)])) if patterns(given) else []


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.float().cpu().numpy()


class PhraseIndex:
    """A searchable index of photos, kept in ``folder``. Threads may share one.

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
        from dbnet_mm.search.segments import Encoding
        from dbnet_mm.search.store import IndexStore

        self.folder = Path(folder).expanduser()
        self._store, self._updating = IndexStore(self.folder), threading.Lock()
        known = self._store.settings() if self._store.exists() else {}
        if not isinstance(model, PhraseInferencer):
            model = PhraseInferencer(model or known.get("model"), device, precision)
        self.inferencer, stored = model, model.stored

        model.model.require_linear("An index")
        channels = model.model.out_channels
        fits = _MOST_REGIONS * Encoding("float16", channels).row_bytes <= _BYTES_PER_PHOTO
        default = "float16" if fits or known else "int8"  # format 1 does not name its encoding
        self._encoding = Encoding(known.get("encoding", default), channels)
        fitting = _BYTES_PER_PHOTO // self._encoding.row_bytes
        fitting = min(max(fitting, _FEWEST_REGIONS), _MOST_REGIONS)
        self.regions = regions or known.get("regions", fitting)
        name = os.path.expanduser(stored.name)
        self._settings = {
            "model": os.path.abspath(name) if os.path.exists(name) else stored.name,
            "fingerprint": stored.fingerprint(),
            "regions": self.regions,
            "encoding": self._encoding.name,
        }
        self._checked_settings()

    def _checked_settings(self) -> dict[str, Any]:
        """The stored settings, which another process may have written since we opened."""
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
        return known

    def _prepare(self, root: Path, prune: bool, exclude: Globs | None) -> tuple[Plan, Update]:
        """Applies the moves and removals, which leaves the encoding to do."""
        update = Update(
            exclude=_globs_in_force(self._checked_settings().get("exclude", []), exclude)
        )
        found = images_in(root, update.exclude, update.skipped) if root.is_dir() else []
        if not found and not prune:
            state = "has no images" if root.is_dir() else "is not a folder"
            raise InputError(
                f"{root} {state}, so the index is unchanged. If its photos are gone for good, "
                "add --prune."
            )
        self._store.save_settings(self._settings | {"exclude": update.exclude})
        present = {str(path): stamp_of(path) for path in found}
        plan = plan_update(self._store.states(), present, root, prune)
        self._store.rearrange(plan.moved, plan.removed)
        arrived = {new for old, (new, _) in plan.moved.items() if new != old}
        update.moved, update.removed = len(arrived), len(plan.removed - present.keys())
        update.unchanged = len(present.keys() - arrived - plan.new.keys() - plan.outdated.keys())
        update.offline = dict(plan.offline)
        return plan, update

    def _encode(self, paths: Sequence[str]) -> Iterator[_Encoded | ImageError]:
        """Each photo's best regions. A panorama keeps as many as the photos that it amounts to."""
        digests = {}

        def load(path: str) -> Photo:
            with decoding(path):
                digests[path] = digest_of(path)
            return self.inferencer.load(path)

        def encode(photos: list[Photo], own_paths: list[str]) -> list[_Encoded]:
            tiles = self.inferencer.options.tiles
            views = [len(tiling.plan_windows(*photo.size, tiles)) for photo in photos]
            counts = [self.regions * -(-count // 2) for count in views]
            # Padding comes last, so the first regions are all that must leave a GPU.
            leading = (part[:, : max(counts)] for part in self.inferencer.encode_photos(photos))
            regions, encoded = Regions(*leading).to(torch.device("cpu")), []
            for row, (photo, path) in enumerate(zip(photos, own_paths, strict=True)):
                kept = regions.valid[row].nonzero()[: counts[row], 0]
                boxes, features = regions.boxes[row, kept], regions.features[row, kept]
                encoded.append(
                    _Encoded(path, digests[path], photo.pages, _array(boxes), _array(features))
                )
            return encoded

        outcomes = map_batches(load, encode, paths, self.inferencer.batch_size)
        for outcome in progress(outcomes, "Indexing", len(paths)):
            yield outcome if isinstance(outcome, ImageError) else outcome[1]

    def _write(self, photos: Sequence[_Encoded], stamps: dict[str, str]) -> "Batch":
        from dbnet_mm.search.store import Entry

        entries = [Entry(p.path, FileState(stamps[p.path], p.digest), p.boxes) for p in photos]
        vectors = self._encoding.to_stored(np.concatenate([photo.features for photo in photos]))
        return self._store.write(entries, vectors, self._encoding.rung_for(vectors))

    def _carry_out(self, plan: Plan, update: Update) -> None:
        """The ranks share the photos. Each writes its own segments, and the first lists them."""
        rank, ranks = get_dist_info()
        todo = plan.new | plan.outdated
        outcomes = self._encode(list(todo)[rank::ranks])
        for _ in range(0, len(todo), _PHOTOS_PER_COMMIT * ranks):
            done = list(islice(outcomes, _PHOTOS_PER_COMMIT))
            good = [outcome for outcome in done if not isinstance(outcome, ImageError)]
            errors = [str(outcome) for outcome in done if isinstance(outcome, ImageError)]
            pages = sum(photo.pages - 1 for photo in good)
            written = self._write(good, todo) if good else None
            batches = list(filter(None, all_gather_object(written)))
            if rank == 0:  # one writer, since SQLite's locks do not hold across machines
                self._store.commit(batches)
            paths = [entry.path for batch in batches for entry in batch.entries]
            update.added += sum(path in plan.new for path in paths)
            update.repaired += sum(path in plan.outdated for path in paths)
            update.unreadable += sorted(sum(all_gather_object(errors), []))
            update.skipped += Counter({FURTHER_PAGES: sum(all_gather_object(pages))})

    def update(self, photos: PathLike, prune: bool = False, exclude: Globs | None = None) -> Update:
        """Bring the index up to date with a folder, recursively. Other folders' photos stay.

        Photos in a folder that is now empty or a dangling link are kept, since it may only be
        unmounted; ``prune`` removes them. The index remembers the globs in ``exclude``, until
        an empty list clears them. In a process group the ranks share the work.
        """
        is_first = get_dist_info()[0] == 0
        root = Path(photos).expanduser().resolve()
        if self.folder.is_dir() and not self._store.exists() and any(self.folder.glob("[!.]*")):
            raise InputError(f"{self.folder} is neither empty nor an index. Name a new folder.")
        with self._updating, sole_use_of(self.folder, is_first):
            shared: list = [None]
            if is_first:
                shared[0] = self._prepare(root, prune, exclude)
            broadcast_object_list(shared)
            plan, update = shared[0]
            self._carry_out(plan, update)
            if is_first:
                self._store.tidy()
        return update

    def search(
        self,
        phrase: str | None = None,
        top_k: int | None = None,
        threshold: float | None = None,
        not_: str | Iterable[str] = (),
        like: ImageLike | Example | None = None,
        box: Sequence[float] | None = None,
    ) -> list[Hit]:
        """The best photos, each with its best box. Every stored region is scored.

        Args:
            phrase: what to find. With ``like`` it is optional, and names the example.
            top_k: at most this many photos, 10 by default. Alone, whatever their score.
            threshold: the least score; by default the model's own.
            not_: drop what fits this phrase, or one of these, better.
            like, box: find more of what is in this box of this image, or of its main subject.
        """
        if not self._store.exists():
            raise InputError(f"{self.folder} is not an index. Make one with `dbnet-mm index`.")
        options = Options(threshold, top_k, not_=inputs.checked_phrases(not_))
        if like is None and box is not None:
            raise InputError("A box needs the photo that it is in: give that with --like.")
        if like is None and not (phrase or "").strip():
            raise InputError("Give a phrase to search for, or a photo with --like.")
        inputs.refuse_list(phrase or "", "Search for one thing at a time.")
        if like is None:
            return self._best_photos(self.inferencer.encode_phrases([phrase or ""]), options)
        if not isinstance(like, Example):
            like = find_example(self.inferencer, like, box, phrase)
        return self._best_photos(self._classifier_of(like, phrase), options)

    def _classifier_of(self, example: Example, phrase: str | None) -> Classifiers:
        """The collection's own regions show what is ordinary."""
        sample = map(self._encoding.from_stored, self._store.sample(_BACKGROUND_PHOTOS))
        background = torch.cat([example.surroundings, *map(example.feature.new_tensor, sample)])
        name = self.inferencer.encode_phrases([phrase]) if phrase else None
        return classifier_from_examples(example.feature[None], background, name)

    def _best_photos(self, query: Classifiers, options: Options) -> list[Hit]:
        weights, bias = self._encoding.to_stored(_array(query.weights))[0], query.biases.item()
        rivals = self.inferencer.encode_rivals(options)
        count, least = options.top_k or DEFAULT_HITS, options.least_score(self.inferencer.threshold)
        best: list[tuple[float, str, list[float]]] = []  # a heap of logit, path and box
        with closing(self._store.scan(weights, 2 * count * self.regions)) as candidates:
            for photo in candidates:
                reach = photo.product + bias + _QUERY_ROUNDING
                if expit(reach) < least or (len(best) == count and reach < best[0][0]):
                    break
                logits = photo.vectors @ weights + bias
                row = self._best_unrivalled(photo, query, rivals) if rivals else logits.argmax()
                if row is not None and expit(float(logits[row])) >= least:
                    entry = float(logits[row]), photo.path, photo.boxes[row].tolist()
                    (heapq.heappush if len(best) < count else heapq.heappushpop)(best, entry)
        best.sort(key=lambda entry: (-entry[0], entry[1]))
        return [Hit(image=path, box=box, score=float(expit(logit))) for logit, path, box in best]

    def _best_unrivalled(
        self, photo: "Candidate", query: Classifiers, rivals: Classifiers
    ) -> int | None:
        """The row that ``detect --not`` would put first, of the photo's stored regions."""
        arrays = photo.boxes, self._encoding.from_stored(photo.vectors)
        regions = Regions.of_one(*(torch.tensor(a, device=self.inferencer.device) for a in arrays))
        found = self.inferencer.select_against(regions, query, rivals, Options(top_k=1))[0]
        return int(found.regions[0]) if len(found.regions) else None
