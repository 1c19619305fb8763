"""The training step in which one of the pathway's own regions stands for each annotated box."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dbnet_mm.models import samples as unpack
from dbnet_mm.models.objective.refining import refiner_losses
from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.models.structures import PhraseBatch, Truths
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.ops.tensors import to_device

if TYPE_CHECKING:
    from dbnet_mm.models.detector import DBNetDetector


def matched_losses(
    model: "DBNetDetector",
    inputs: Sequence[Tensor],
    samples: unpack.Samples,
    truths: Truths,
    phrases: PhraseBatch,
) -> dict[str, Tensor]:
    """The losses of a model with a matcher."""
    proposed, sizes = model.unadapted_regions(inputs, samples), unpack.sizes_of(inputs, samples)
    regions, channels = model.adapt(proposed, sizes), model.region_pathway.out_channels
    classifiers = model.encode_phrases_afresh(phrases.texts)
    with torch.no_grad():
        logits = model.score(regions, classifiers)
    matches, losses = model.matcher.match(regions, logits, truths), {}
    if regions.boxes.requires_grad:
        losses["loss_box"] = model.matcher.box_loss(regions, matches, truths)
    positives = None
    if model.sampler.all_regions:
        positives = matches.positives(truths, logits)
    else:  # each annotated box joins the sample, with the feature of its match
        matched = Boxes(truths.boxes, matches.valid[..., 0])
        regions = model.sampler.sample_encoded_regions(regions, matched, matches.regions[..., 0])
    boxes = Boxes(regions.boxes, regions.valid)
    labels = model.assigner.assign(boxes, truths, phrases, positives)
    if model.adapter:
        losses["loss_object"] = model.adapter.loss(regions, labels)
    if refiner := model.adapter and model.adapter.refiner:
        photos = unpack.rgb_images(inputs, model.device), to_device(sizes, model.device), proposed
        weights = classifiers.weights[:, channels : channels + refiner.out_channels]
        with full_precision(model.device):
            losses |= refiner_losses(refiner, model.assigner, *photos, weights, truths, phrases)
    own = regions._replace(features=regions.features[..., :channels])
    with model.autocast():
        losses |= model.head.auxiliary_losses(model.text_encoder, own)
    return model.head.losses(classifiers, regions, labels, phrases) | losses
