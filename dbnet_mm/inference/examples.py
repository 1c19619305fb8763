"""Classifiers from example boxes. An example then works wherever a phrase does.

Shapes: K kinds of thing, E examples of one, N background regions, R regions, D channels.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from dbnet_mm.inference import inputs
from dbnet_mm.inference.inputs import ImageLike
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.ops.boxes import nearest_boxes, pairwise_iou
from dbnet_mm.utils.errors import InputError

if TYPE_CHECKING:
    from dbnet_mm.inference.inferencer import PhraseInferencer

_SHRINKAGE = 10.0  # mean eigenvalues added to the background's covariance
_MAX_BACKGROUND = 2000
# From likeness to a logit. On COCO, another photo's thing of the same class is about a third as
# like an example as the example itself is.
_GAIN, _MIDPOINT = 11.0, 0.33
# With a name, the logits are mixed. Both count the thing's rarity, so the offset gives one back.
_EXAMPLE_WEIGHT, _NAME_WEIGHT, _MIX_OFFSET = 0.5, 0.7, 1.0
_FIT_WEIGHT, _RANK_WEIGHT, _LEAST_FIT = 20.0, 0.3, 0.4
_SUBJECT_CANDIDATES = 3
_SURROUNDINGS = 200


def features_at(regions: Regions, boxes: Tensor) -> Tensor:
    """(E, D) for ``boxes`` (E, 4) of the first image: means of the regions that fit each best.

    One region has quirks of its own. A mean of the closest also teaches what a close fit is like.
    """
    own, features = regions.boxes[0][regions.valid[0]], regions.features[0][regions.valid[0]]
    overlap, ranks = pairwise_iou(boxes, own), torch.arange(1, len(own) + 1, device=own.device)
    shares = (_FIT_WEIGHT * overlap - _RANK_WEIGHT * ranks.log()).softmax(1)
    # A box that no region fits would get a mean of the whole photo.
    nearest = features[nearest_boxes(boxes[None], own[None])[0]].float()
    return (shares @ features.float()).where(overlap.amax(1, keepdim=True) > _LEAST_FIT, nearest)


class Background:
    """Any regions at all (N, D); they may include the things that are looked for.

    They show what all regions share and how they commonly vary. Neither should count as likeness.
    """

    def __init__(self, features: Tensor) -> None:
        self.rows = slice(None, None, -(-len(features) // _MAX_BACKGROUND))
        sample = features[self.rows].float()
        self.mean = sample.mean(0)
        self._spread = spread = sample - self.mean
        ridge = _SHRINKAGE * spread.square().sum() / spread.shape[1] + 1e-6
        self._gram = spread @ spread.T + ridge * torch.eye(len(spread), device=spread.device)

    def fit(self, values: Tensor) -> Tensor:
        """Weights (K, D) that predict ``values`` (K, n) of the ``rows``, by ridge regression."""
        return torch.linalg.solve(self._gram, values.T).T @ self._spread

    def likeness(self, examples: Tensor) -> Tensor:
        """Linear discriminants (K, D), which rise by 1 from the mean region to each of (K, D)."""
        offsets = examples.float() - self.mean
        # (covariance + ridge)^-1 offset, up to a factor, solved in N unknowns and not in D.
        directions = offsets - self.fit(offsets @ self._spread.T)
        return directions / (directions * offsets).sum(1, keepdim=True).clamp(min=1e-12)


def classifiers_like(examples: Sequence[Tensor], background: Background) -> Classifiers:
    """A classifier for each set of examples (E, D). Its logit is 0 for a fair match."""
    likeness = background.likeness(torch.stack([own.float().mean(0) for own in examples]))
    # The mean of more examples has fewer traits of its own, so a new one comes closer to it.
    counts = likeness.new_tensor([len(own) for own in examples])
    midpoints = _MIDPOINT * counts / (1 + _MIDPOINT * (counts - 1))
    return Classifiers(_GAIN * likeness, -_GAIN * (likeness @ background.mean + midpoints))


def classifier_from_examples(
    examples: Tensor, background: Tensor, name: Classifiers | None = None
) -> Classifiers:
    """One classifier for regions like ``examples`` (E, D), among regions like ``background``.

    ``name`` is the classifier of a phrase for the thing, if there is one.
    """
    weights, biases = classifiers_like([examples], Background(background))
    if name is None:
        return Classifiers(weights, biases)
    weights = _EXAMPLE_WEIGHT * weights + _NAME_WEIGHT * name.weights
    return Classifiers(weights, _EXAMPLE_WEIGHT * biases + _NAME_WEIGHT * name.biases + _MIX_OFFSET)


class Example(NamedTuple):
    """One region of a photo, chosen to stand for a kind of thing."""

    box: list[float]
    feature: Tensor  # (D,)
    surroundings: Tensor  # (R, D) the regions that were encoded with it, itself included


def example_at(regions: Regions, row: int) -> Example:
    """A region of the first image."""
    surroundings = regions.features[0][regions.valid[0]][:_SURROUNDINGS]
    return Example(regions.boxes[0, row].tolist(), regions.features[0, row], surroundings)


def _main_subject(regions: Regions) -> int:
    """The largest of the regions that are most like an object."""
    boxes = regions.boxes[0][regions.valid[0]][:_SUBJECT_CANDIDATES]
    return int((boxes[:, 2:] - boxes[:, :2]).prod(1).argmax())


def find_example(
    inferencer: "PhraseInferencer",
    image: ImageLike,
    box: Sequence[float] | None = None,
    phrase: str | None = None,
) -> Example:
    """What is in ``box``; without one, what fits ``phrase`` best, or else the main subject."""
    if not inputs.is_single_image(image):
        raise InputError("The example must be one photo, not a folder or a list.")
    photo = inferencer.decode(next(inputs.expand_images(image)))
    given = None if box is None else inputs.checked_boxes([box])
    if given is not None and ((given[0, :2] >= photo.size) | (given[0, 2:] <= 0)).any():
        raise InputError(f"The box {list(box or ())} is outside the photo, which is {photo.size}.")
    if given is not None:
        return example_at(inferencer.encode_photos([photo], [given]), 0)
    regions = inferencer.encode_photos([photo])
    if not phrase:
        return example_at(regions, _main_subject(regions))
    logits = inferencer.score(regions, inferencer.encode_phrases(phrase))
    return example_at(regions, int(logits.argmax()))
