"""The paper's training step: sample regions, then label them by their overlap with the truths."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from dbnet_mm.models import samples as unpack
from dbnet_mm.models.structures import PhraseBatch, Regions, Truths
from dbnet_mm.ops.boxes import Boxes, pad_boxes
from dbnet_mm.utils.errors import InputError

if TYPE_CHECKING:
    from dbnet_mm.models.detector import DBNetDetector


def _sampled_regions(
    model: "DBNetDetector", inputs: Sequence[Tensor], samples: unpack.Samples, truths: Truths
) -> tuple[Regions, Truths, dict[str, Tensor]]:
    """The sampled regions, the truths in the same pixels, and the pathway's own losses."""
    if stored := unpack.stored_regions_of(samples, model.device):
        return model.sampler.sample_encoded_regions(stored, truths.objects), truths, {}
    images = unpack.rgb_images(inputs, model.device)
    batch = model.preprocessing(images, not unpack.were_resized(samples))
    truths = truths._replace(boxes=truths.boxes * batch.scales)
    given = unpack.proposals_of(samples)
    proposals = batch.to_resized(pad_boxes(given).to(model.device)) if given else None
    with model.autocast():
        regions, losses = model.region_pathway.training_regions(
            batch, proposals, truths.objects, model.sampler
        )
    return regions, truths, losses


def sampled_losses(
    model: "DBNetDetector",
    inputs: Sequence[Tensor],
    samples: unpack.Samples,
    truths: Truths,
    phrases: PhraseBatch,
) -> dict[str, Tensor]:
    """The losses of a model without a matcher."""
    if model.adapter or model.sampler.all_regions:
        raise InputError("An adapter, and all_regions, need a model.train_cfg.matcher.")
    regions, truths, losses = _sampled_regions(model, inputs, samples, truths)
    with model.autocast():
        losses |= model.head.auxiliary_losses(model.text_encoder, regions)
    classifiers = model.encode_phrases_afresh(phrases.texts)
    # Labelling comes last: where no loader has done its METEOR, a GPU has work queued by now.
    labels = model.assigner.assign(Boxes(regions.boxes, regions.valid), truths, phrases)
    return model.head.losses(classifiers, regions, labels, phrases) | losses
