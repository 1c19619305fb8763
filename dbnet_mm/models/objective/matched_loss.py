"""The training step in which one of the pathway's own regions stands for each annotated box."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from dbnet_mm.models import samples as unpack
from dbnet_mm.models.structures import PhraseBatch, Truths
from dbnet_mm.ops.boxes import Boxes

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
    regions = model.unadapted_regions(inputs, samples)
    regions = model.adapt(regions, unpack.sizes_of(inputs, samples))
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
    own = regions._replace(features=regions.features[..., : model.region_pathway.out_channels])
    with model.autocast():
        losses |= model.head.auxiliary_losses(model.text_encoder, own)
    return model.head.losses(classifiers, regions, labels, phrases) | losses
