"""What the parts of the detector hand each other."""

from typing import NamedTuple

from torch import Tensor

from dbnet_mm.ops.boxes import Boxes

POSITIVE, NEGATIVE, IGNORED = 1, 0, -1


class ImageBatch(NamedTuple):
    pixels: Tensor  # (B, 3, H, W) resized, normalized and padded
    sizes: Tensor  # (B, 2) width and height before padding
    scales: Tensor  # (B, 1, 4) multiply a box in the original image by this


class Regions(NamedTuple):
    """Ordered by objectness, or as given."""

    boxes: Tensor  # (B, R, 4) float32
    features: Tensor  # (B, R, D)
    valid: Tensor  # (B, R), False for padding


class Classifiers(NamedTuple):
    """A linear classifier for each phrase. A leading axis B gives each image its own phrases."""

    weights: Tensor  # (T, D)
    biases: Tensor  # (T,)


class Truths(NamedTuple):
    boxes: Tensor  # (B, G, 4)
    valid: Tensor  # (B, G)
    phrases: Tensor  # (B, G) index into PhraseBatch.texts
    crowd: Tensor  # (B, G)

    @property
    def objects(self) -> Boxes:
        return Boxes(self.boxes, self.valid & ~self.crowd)


class PhraseBatch(NamedTuple):
    """The distinct phrases of a training batch, the images' own ones first."""

    texts: list[str]
    own: Tensor  # (B, T) on the CPU: annotated on this image
    outside: Tensor  # (B, T) on the CPU: drawn for this image from the rest of the data
