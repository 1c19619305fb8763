"""What the parts of the detector hand each other. Shapes are named as in ``dbnet_mm.ops``."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from dbnet_mm.ops.boxes import Boxes, clip_boxes
from dbnet_mm.ops.tensors import to_device, to_host

POSITIVE, NEGATIVE, IGNORED = 1, 0, -1


def places_by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    """The positions of equal keys, such as those of the images of each shape."""
    groups: dict[Hashable, list[int]] = {}
    for place, key in enumerate(keys):
        groups.setdefault(key, []).append(place)
    return list(groups.values())


class ImageBatch(NamedTuple):
    """Images as a network takes them."""

    pixels: Tensor  # (B, 3, H, W) resized, normalized and padded
    sizes: Tensor  # (B, 2) width and height before padding
    scales: Tensor  # (B, 1, 4) multiply a box in the original image by this
    colours: Tensor  # (3, 4) the affine map from a pixel back to RGB, on the scale 0 to 255
    shapes: tuple[tuple[int, int], ...] = ()  # each image's padded height and width, were it alone

    def to_rgb(self, pixels: Tensor) -> Tensor:
        """Undo the normalization of (B, 3, H, W), for a network that has its own."""
        return (pixels.movedim(1, 3) @ self.colours[:, :3].T + self.colours[:, 3]).movedim(3, 1)

    def to_shares(self, boxes: Tensor) -> Tensor:
        """From (B, R, 4) in ``pixels`` to shares of each image's width and height, 0 to 1."""
        return (boxes / self.sizes.repeat(1, 2)[:, None]).clamp(0, 1)

    def to_resized(self, boxes: Boxes) -> Boxes:
        """From the original images' pixels to those of ``pixels``."""
        return Boxes(boxes.xyxy * self.scales, boxes.valid)

    def to_original(self, boxes: Tensor) -> Tensor:
        """From (B, R, 4) in ``pixels`` back to the original images, and inside them."""
        return clip_boxes(boxes / self.scales, self.original_sizes())

    def original_sizes(self) -> Tensor:
        """(B, 2) width and height before resizing."""
        return (self.sizes / self.scales[:, 0, :2]).round()


class Regions(NamedTuple):
    """Boxes with their features, ordered by objectness or as they were given."""

    boxes: Tensor  # (B, R, 4) float32
    features: Tensor  # (B, R, D)
    valid: Tensor  # (B, R), False for padding

    @staticmethod
    def of_one(boxes: Tensor, features: Tensor) -> "Regions":
        """A batch of one image, from its boxes (R, 4) and features (R, D)."""
        return Regions(boxes[None], features[None], boxes.new_ones(1, len(boxes)).bool())

    def of_image(self, index: int) -> "Regions":
        """One image's regions, as a batch of one."""
        return Regions(*(column[index : index + 1] for column in self))

    def to(self, device: torch.device) -> "Regions":
        """On ``device``. Going to the CPU waits once for a GPU, and coming from it never."""
        if device.type == "cpu":
            return Regions(*to_host(self))
        return Regions(*(to_device(column, device) for column in self))

    @staticmethod
    def merge(parts: Sequence["Regions"], places: Sequence[Sequence[int]]) -> "Regions":
        """One padded batch, in which the images of ``parts[i]`` stand at ``places[i]``."""
        if len(parts) == 1:
            return parts[0]
        rows = {}
        for part, part_places in zip(parts, places, strict=True):
            for index, place in enumerate(part_places):
                rows[place] = [column[index] for column in part]
        columns = zip(*(rows[place] for place in sorted(rows)), strict=True)
        return Regions(*(pad_sequence(list(column), batch_first=True) for column in columns))


class Classifiers(NamedTuple):
    """A linear classifier over region features for each phrase."""

    weights: Tensor  # (T, D)
    biases: Tensor  # (T,)

    @staticmethod
    def from_vectors(vectors: Tensor, channels: int) -> "Classifiers":
        """From (T, D), whose biases are zero, or from (T, D + 1) with the biases last."""
        padded = F.pad(vectors, (0, 1))
        return Classifiers(padded[:, :channels], padded[:, channels])


def take_phrases(phrases: Any, rows: slice | Tensor) -> Any:
    """Some rows of ``Classifiers``, or of whatever else a head makes of phrases."""
    return type(phrases)(*(column[rows] for column in phrases))


class Truths(NamedTuple):
    """A training batch's annotated boxes."""

    boxes: Tensor  # (B, G, 4)
    valid: Tensor  # (B, G)
    phrases: Tensor  # (B, G) index into PhraseBatch.texts
    crowd: Tensor  # (B, G) True for a box around many objects

    @property
    def objects(self) -> Boxes:
        """The boxes of single objects."""
        return Boxes(self.boxes, self.valid & ~self.crowd)


class PhraseBatch(NamedTuple):
    """The distinct phrases of a training batch, the images' own ones first."""

    texts: list[str]
    own: Tensor  # (B, T) on the CPU: annotated on this image
    outside: Tensor  # (B, T) on the CPU: drawn for this image from the rest of the data
    similar: Tensor | None = None  # the assigner's (A, T), if a loader has worked it out


class PhraseWork(NamedTuple):
    """What a loader's worker has worked out for a training step."""

    phrases: PhraseBatch
    tokens: Tensor  # (T, L)

    def is_for(self, phrases: PhraseBatch) -> bool:
        own = self.phrases
        return own.texts == phrases.texts and all(map(torch.equal, own[1:3], phrases[1:3]))
