"""Teaching a model classes from example boxes, with no training run.

Shapes: K classes, E examples of one, R regions, D channels.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dbnet_mm.data.tables.table import PhraseTable
from dbnet_mm.inference.examples import Background, classifiers_like
from dbnet_mm.models import ComposedRegionPathway, DBNetDetector, TaughtClasses
from dbnet_mm.models.borrowing import BORROWABLE
from dbnet_mm.models.regions.margins import class_margins, margins_around
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.storage.model_folder import StoredModel, pack_digests, save_model, trained_digests
from dbnet_mm.storage.published import pretrained_names
from dbnet_mm.text.wordings import bare_phrase
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.images import Photo, read_photo
from dbnet_mm.utils.progress import progress
from dbnet_mm.utils.weights import PINNED_REVISIONS

_BACKGROUND_PHOTOS = 40  # the first so many that are shown
_LATER_TOWERS = 0.6  # SigLIP's channels also say which photo a region is in
_OBJECTNESS_WEIGHT = 1.4
# A name counts fully if it finds the examples, and not at all if they are this many logits short.
_NAME_WEIGHT, _NAME_REACH = 0.8, 10.0
# The share of a name that works, against one example; and how fast more examples lower it.
_NAME_SHARE, _NAME_DECAY = 0.6, 0.7
_NAME_FAILS, _NAME_WORKS = -2.0, 1.0  # its best logit in the example photos, from the threshold
_CROP_MARGIN = 1.0  # of its size, on each side


class Shown(NamedTuple):
    """A photo with example boxes."""

    photo: Photo
    boxes: np.ndarray  # (E, 4)
    labels: Sequence[str]
    is_crop: bool = False


def shown_in(table: PhraseTable, least_side: int) -> Iterator[Shown]:
    """The readable photos of all splits that have boxes. Crowds are no examples."""
    images = np.flatnonzero(table.image_readable)
    for image in progress(images[np.unique(table.object_rows(images)[1])], "Encoding examples"):
        rows = table.object_rows(image[None])[0]
        photo = read_photo(table.image_paths[image], least_side, bool(table.image_upright[image]))
        boxes = table.boxes[rows].clip(0, photo.size * 2).astype(np.float32)
        inside = (boxes[:, 2:] > boxes[:, :2]).all(1)  # the table's report names the others
        if inside.any():
            yield Shown(
                photo, boxes[inside], table.phrases.take(table.region_phrases[rows][inside])
            )


def shown_boxes(photo: Photo, boxes: np.ndarray, label: str) -> Shown:
    if (outside := ((boxes[:, :2] >= photo.size) | (boxes[:, 2:] <= 0)).any(1)).any():
        box = boxes[outside.argmax()].tolist()
        raise InputError(f"The box {box} is outside {photo.path or 'its photo'}, of {photo.size}.")
    return Shown(photo, boxes.clip(0, photo.size * 2).astype(np.float32), [label] * len(boxes))


def shown_crop(crop: Photo, label: str) -> Shown:
    """A picture of the thing alone, with room around it, as a thing has in a photo."""
    height, width = crop.pixels.shape[:2]
    y, x = round(_CROP_MARGIN * height), round(_CROP_MARGIN * width)
    corners = crop.pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    pixels = np.full((height + 2 * y, width + 2 * x, 3), np.median(corners, 0), np.uint8)
    pixels[y : y + height, x : x + width] = crop.pixels
    frame = np.array([[x, y, x + width, y + height]], np.float32)
    return Shown(Photo.of(pixels), frame, [label], is_crop=True)


def _channel_weights(model: DBNetDetector) -> Tensor:
    """(D,): how much each channel counts for likeness. Where a box is does not count."""
    weights, pathway = torch.ones(model.out_channels, device=model.device), model.region_pathway
    if isinstance(pathway, ComposedRegionPathway):
        sizes = [tower.out_channels for tower in pathway.towers]
        weights[sizes[0] : sum(sizes)] = _LATER_TOWERS
        weights[sum(sizes) : pathway.out_channels] = 0
    return weights


def name_shares(best: Tensor, counts: Tensor) -> Tensor:
    """(K,): how far each class stays with its name, given ``counts`` (K,) of examples.

    One example may be an odd one, and must not overrule a name that works. A name works if its
    ``best`` (K,) logit in the example photos passes the threshold, which is 0 here. Names tend to
    work or fail together, as words or as codes, so the others count for half.
    """
    works = ((best + best.mean()) / 2 - _NAME_FAILS) / (_NAME_WORKS - _NAME_FAILS)
    return _NAME_SHARE * works.clamp(0, 1) / counts**_NAME_DECAY


class Lessons:
    """All that one model has been shown, and the classes that follow from it."""

    def __init__(self, model: DBNetDetector, threshold: float) -> None:
        self.model = model
        self.threshold_logit = torch.tensor(threshold).logit(1e-4).item()
        self.own: TaughtClasses | None = model.taught  # what it knew before
        self.examples: dict[str, list[Tensor]] = {}
        self.margins: dict[str, list[float]] = {}  # of the examples, by their bare label
        self.surroundings: list[Tensor] = []  # each (R, D), by objectness
        self.digests = np.zeros(0, np.uint64)  # of the photos, where they are known

    @property
    def count(self) -> int:
        return sum(map(len, self.examples.values()))

    def copy(self) -> "Lessons":
        other = copy.copy(self)
        other.examples = {name: list(own) for name, own in self.examples.items()}
        other.margins = {name: list(own) for name, own in self.margins.items()}
        other.surroundings = list(self.surroundings)
        return other

    def add(self, labels: Sequence[str], features: Tensor, regions: Regions) -> None:
        """Examples (E, D), and their photo's regions. "A bolt" is an example of "bolt"."""
        known = {bare_phrase(n): n for n in (*(self.own.names if self.own else ()), *self.examples)}
        for label, feature in zip(labels, features.float(), strict=True):
            name = known.setdefault(bare_phrase(label), label)
            self.examples.setdefault(name, []).append(feature)
        if len(self.surroundings) < _BACKGROUND_PHOTOS:
            self.surroundings.append(regions.features[regions.valid].float())

    def measure(self, labels: Sequence[str], boxes: Tensor, regions: Regions) -> None:
        """Note how much room the user's ``boxes`` (E, 4) leave around the model's own."""
        own = regions.boxes[regions.valid]
        for label, box in zip(labels, boxes, strict=True):
            self.margins.setdefault(bare_phrase(label), []).extend(margins_around(box[None], own))

    def _config(self) -> dict[str, Any]:
        """Of the table: the model's own classes, then the new ones."""
        own = self.own
        margins = dict.fromkeys(own.names if own else (), 0.0)
        if own and own.margins is not None:
            margins = dict(zip(own.names, own.margins.tolist(), strict=True))
        measured = [self.margins.get(bare_phrase(name), []) for name in self.examples]
        margins |= zip(self.examples, class_margins(measured), strict=True)
        return {"type": "TaughtClasses", "names": list(margins), "margins": list(margins.values())}

    def _table(self) -> TaughtClasses:
        """The model's own classes as they were, then the new ones, which are only their names."""
        own, table = self.own, self.model.build_taught(self._config())
        table.requires_grad_(False).to(self.model.device).read_names(self.model.text_encoder)
        if own:
            rows = slice(len(own.names))
            table.weights[rows] = F.pad(
                own.weights, (own.region_channels - own.weights.shape[1], 0)
            )
            table.gains[rows], table.biases[rows], table.others = own.gains, own.biases, own.others
            table.biases[len(own.names) :] = own.others
        return table

    def _from_examples(self, examples: list[Tensor], means: Tensor) -> Classifiers:
        """Likeness and objectness. The mean example's objectness counts as 0."""
        weights = _channel_weights(self.model)
        background = Background(torch.cat(self.surroundings) * weights)
        like = classifiers_like([own * weights for own in examples], background)
        # Objectness is no linear function of a feature, but this is the nearest that is.
        ranks = torch.cat([torch.arange(1.0, len(own) + 1) for own in self.surroundings])
        merit = -ranks[background.rows].log().to(weights)
        objectness = _OBJECTNESS_WEIGHT * background.fit((merit - merit.mean())[None])[0] * weights
        return Classifiers(like.weights * weights + objectness, like.biases - means @ objectness)

    @torch.no_grad()
    def classes(self) -> TaughtClasses:
        """Each class's logit is at the model's threshold for a fair match to its examples."""
        table = self._table()
        rows = [table.names.index(name) for name in self.examples]
        examples = [torch.stack(own) for own in self.examples.values()]
        means = torch.stack([own.mean(0) for own in examples])
        shown = self._from_examples(examples, means)

        text = self.model.text_encoder.encode_phrases(list(self.examples), self.model.device)
        with self.model.autocast():
            named = table(text, self.model.head)
        at_examples = (named.weights * means).sum(1) + named.biases
        trust = _NAME_WEIGHT * (1 + (at_examples - self.threshold_logit) / _NAME_REACH).clamp(0, 1)
        rest = shown.biases - trust * at_examples + self.threshold_logit
        # The class is that classifier, mixed with its name's own.
        best = (torch.cat(self.surroundings) @ named.weights.float().T + named.biases).amax(0)
        share = name_shares(best - self.threshold_logit, best.new_tensor(list(map(len, examples))))
        gains = share + (1 - share) * trust
        table.gains[rows] *= gains
        table.weights[rows] *= gains[:, None]
        table.weights[rows] += (1 - share[:, None]) * shown.weights
        table.biases[rows] = gains * table.biases[rows] + (1 - share) * rest
        return table

    def save(self, stored: StoredModel, classes: list[str], folder: Path) -> None:
        """Write ``stored`` with these classes. Towers that we pin are named, and not copied."""
        table: Any = self.model.taught
        config = copy.deepcopy(stored.card.model)
        if stored.weights_file is None and set(pretrained_names(config)) <= set(PINNED_REVISIONS):
            config["borrowed"] = list(BORROWABLE)
        stored = replace(stored, card=msgspec.structs.replace(stored.card, model=config))
        detector = stored.build(precision="fp32")
        if self.examples:
            detector.taught = table = copy.deepcopy(table).cpu()
            table.keys = table.encode_names(detector.text_encoder)  # ours may be from 8 bits
            config["taught"] = self._config()
        digests = pack_digests(np.concatenate([trained_digests(stored.card), self.digests]))
        card = msgspec.structs.replace(
            stored.card, model=config, classes=classes, trained_photos=digests
        )
        save_model(folder, detector, card)
