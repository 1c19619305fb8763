"""Classifiers from example boxes. An example then works wherever a phrase does.

Shapes: E examples, N background regions, R regions, D channels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dbnet_mm.inference import inputs
from dbnet_mm.inference.inferencer import PhraseInferencer
from dbnet_mm.inference.inputs import ImageLike
from dbnet_mm.models.structures import Classifiers, Regions
from dbnet_mm.utils.errors import InputError

_SHRINKAGE = 10.0  # mean eigenvalues added to the background's covariance
_MAX_BACKGROUND = 2000
# From likeness to a logit. On COCO, another photo's thing of the same class is about a third as
# like an example as the example itself is.
_GAIN, _MIDPOINT = 11.0, 0.33
_NAME_WEIGHT = 0.4
_SUBJECT_CANDIDATES = 3
_SURROUNDINGS = 200


def classifier_from_examples(
    examples: Tensor, background: Tensor, name: Classifiers | None = None
) -> Classifiers:
    """One classifier for regions like ``examples`` (E, D), by linear discriminant analysis.

    ``background`` (N, D) is any regions at all; it may include other such things. It shows what
    all regions share and how they commonly vary, and neither should count as likeness.
    ``name`` is the classifier of a phrase for the thing, if there is one.
    """
    background = background[:: -(-len(background) // _MAX_BACKGROUND)].float()
    mean = background.mean(0)
    spread, offset = background - mean, examples.float().mean(0) - mean
    # (covariance + ridge)^-1 offset, up to a factor, solved in N unknowns and not in D.
    ridge = _SHRINKAGE * spread.square().sum() / spread.shape[1] + 1e-6
    gram = spread @ spread.T + ridge * torch.eye(len(spread), device=spread.device)
    direction = offset - spread.T @ torch.linalg.solve(gram, spread @ offset)
    # Likeness is 0 for the mean region and 1 for the mean example.
    likeness = direction / (direction @ offset).clamp(min=1e-12)
    weights, bias = _GAIN * likeness, -_GAIN * (likeness @ mean + _MIDPOINT)
    if name is not None:
        weights = weights + _NAME_WEIGHT * name.weights[0]
        bias = bias + _NAME_WEIGHT * name.biases[0]
    return Classifiers(weights[None], bias[None])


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
    inferencer: PhraseInferencer,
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
