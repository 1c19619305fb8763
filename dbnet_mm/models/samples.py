"""Between mmdet's data samples and our batched tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dbnet_mm.models.postprocessing import Selection
from dbnet_mm.models.structures import PhraseBatch, Regions, Truths
from dbnet_mm.ops.boxes import pad_boxes
from dbnet_mm.ops.tensors import to_device
from dbnet_mm.utils.errors import InputError

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample

Samples = Sequence["DetDataSample"]


def rgb_images(inputs: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """On ``device``. mmdet's pipelines give (3, H, W) images with blue first."""
    images = (to_device(image, device) for image in inputs)
    return [torch.stack([image[2], image[1], image[0]], -1).permute(2, 0, 1) for image in images]


def phrases_of(sample: "DetDataSample") -> list[str]:
    """The sample's ``text`` as a list. With ``custom_entities``, a string is split at stops."""
    text = sample.get("text")
    if text is None:
        raise InputError("DBNet needs phrases to look for: pass texts=...")
    if not isinstance(text, str):
        return list(text)
    if not sample.get("custom_entities"):
        return [text]
    return [part.strip() for part in text.rstrip(" .").split(". ") if part.strip()]


def were_resized(samples: Samples) -> bool:
    """Whether a transform such as mmdet's ``RandomChoiceResize`` chose the images' sizes."""
    return any("scale_factor" in sample for sample in samples)


def proposals_of(samples: Samples) -> list[Tensor] | None:
    return [s.proposals.bboxes for s in samples] if "proposals" in samples[0] else None


def stored_regions_of(samples: Samples, device: torch.device) -> Regions | None:
    """The regions that were encoded ahead of time, if the samples carry them."""
    if not all("regions" in sample for sample in samples):
        return None
    boxes, valid = pad_boxes([sample.regions.bboxes for sample in samples]).to(device)
    features = [to_device(sample.regions.features, device) for sample in samples]
    filler = features[0].new_zeros(1, features[0].shape[1])  # as pad_boxes leaves one place
    return Regions(boxes, pad_sequence([*features, filler], batch_first=True)[:-1].float(), valid)


def sizes_of(images: Sequence[Tensor], samples: Samples = ()) -> Tensor:
    """(B, 2) widths and heights. A sample with stored regions has only a stand-in image."""
    shapes = [s.ori_shape for s in samples if "regions" in s] or [i.shape[1:] for i in images]
    return torch.tensor([[width, height] for height, width in shapes], dtype=torch.float32)


def truths_of(samples: Samples, phrases: PhraseBatch, device: torch.device) -> Truths:
    """Annotated boxes, then crowds, in each image's own pixels."""
    place = {text: index for index, text in enumerate(phrases.texts)}
    boxes, indices, counts = [], [], []
    for sample in samples:
        parts = [sample.gt_instances]
        if "ignored_instances" in sample:
            parts.append(sample.ignored_instances)
        boxes.append(torch.cat([part.bboxes for part in parts]))
        lookup = torch.tensor([place[text] for text in phrases_of(sample)], dtype=torch.long)
        lookup = to_device(lookup, boxes[0].device)
        indices.append(lookup[torch.cat([part.labels for part in parts])])
        counts.append(len(sample.gt_instances))
    xyxy, valid = pad_boxes(boxes)
    index = pad_sequence([*indices, indices[0].new_zeros(1)], batch_first=True)[:-1]
    crowd = torch.arange(xyxy.shape[1]) >= torch.tensor(counts)[:, None]
    return Truths(*(to_device(column, device) for column in (xyxy, valid, index, crowd)))


def ask_for_classes(samples: Samples) -> bool:
    """Whether these are test samples of data with classes."""
    return "queries" in samples[0] and samples[0].queries.has_classes


def set_predictions(sample: "DetDataSample", field: str, boxes: Tensor, found: Selection) -> None:
    """Store what was ``found`` among ``boxes`` (R, 4) on the CPU, undoing a pipeline's resizing."""
    if "scale_factor" in sample:
        boxes = boxes / boxes.new_tensor(sample.scale_factor).repeat(2)
    names = np.array(phrases_of(sample), object)[found.phrases.numpy()]
    instances = InstanceData(
        bboxes=boxes[found.regions],
        scores=found.scores,
        labels=found.phrases,
        label_names=names.tolist(),
    )
    setattr(sample, field, instances)
