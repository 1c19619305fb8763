"""OWL-ViT's image tower as a region pathway. See ``dbnet_mm.models.owlvit`` for the model."""

from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_convert, generalized_box_iou_loss

from dbnet_mm.models.interfaces import RegionPathway
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.owlvit import DEFAULT_MODEL, open_parts, unit_vectors
from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.models.structures import ImageBatch, Regions
from dbnet_mm.ops.boxes import Boxes, clip_boxes, nearest_boxes, take
from dbnet_mm.ops.tensors import masked_mean
from dbnet_mm.utils.errors import InputError


@MODELS.register_module()
class OwlViTRegionPathway(RegionPathway):
    """The image tower. Each patch predicts one box; a given box takes the nearest one's feature.

    Args:
        pretrained: a Hugging Face name or a folder.
        box_loss_weight: of the GIoU loss that pulls the nearest box to each annotated one.
    """

    float32_parts = ("class_head", "box_head")
    packed_parts = ("tower",)
    box_bias: Tensor

    def __init__(self, pretrained: str = DEFAULT_MODEL, box_loss_weight: float = 1.0) -> None:
        super().__init__()
        parts = "owlvit.vision_model", "layer_norm", "class_head", "box_head"
        folder, model, modules = open_parts(pretrained, parts)
        self.tower: Any = modules[0]
        self.layer_norm = modules[1]
        self.class_head: Any = modules[2]
        self.box_head = modules[3]
        self.register_buffer("box_bias", model.box_bias, persistent=False)
        self.image_size = model.config.vision_config.image_size
        self.out_channels = model.config.text_config.hidden_size + 1
        self.box_loss_weight = box_loss_weight
        self._files = {"config.json": (folder / "config.json").read_bytes()}

    def files(self) -> dict[str, bytes]:
        return self._files

    def _predict(self, images: ImageBatch) -> Regions:
        if images.pixels.shape[2:] != (self.image_size, self.image_size):
            raise InputError(f"This OWL-ViT needs preprocessing.short_side={self.image_size}.")
        tokens = self.tower.post_layernorm(self.tower(images.pixels).last_hidden_state)
        with full_precision(tokens.device):
            tokens = self.layer_norm((tokens[:, 1:] * tokens[:, :1]).float())
            centred = (self.box_head(tokens) + self.box_bias).sigmoid()
            head = self.class_head
            scale = F.elu(head.logit_scale(tokens)) + 1
            features = (
                torch.cat([unit_vectors(head.dense0(tokens)), head.logit_shift(tokens)], -1) * scale
            )
        boxes = box_convert(centred, "cxcywh", "xyxy") * self.image_size
        order = features[..., -1].argsort(dim=1, descending=True)
        return Regions(take(boxes, order), take(features, order), torch.ones_like(order).bool())

    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        regions = self._predict(images)
        if boxes is None:
            return regions
        nearest = nearest_boxes(*(clip_boxes(b, images.sizes) for b in (boxes.xyxy, regions.boxes)))
        return Regions(boxes.xyxy, take(regions.features, nearest), boxes.valid)

    def training_regions(
        self, images: ImageBatch, proposals: Boxes | None, truths: Boxes, sampler: RegionTextSampler
    ) -> tuple[Regions, dict[str, Tensor]]:
        if proposals is not None:
            raise InputError("OWL-ViT trains on its own boxes; leave --proposals out.")
        regions = self._predict(images)
        nearest = nearest_boxes(truths.xyxy, regions.boxes.detach())
        error = generalized_box_iou_loss(take(regions.boxes, nearest), truths.xyxy)
        losses = {"loss_box": self.box_loss_weight * masked_mean(error, truths.valid)}
        return sampler.sample_encoded_regions(regions, truths), losses
