"""The paper's region pathway: a shared trunk, RoI pooling and a per-region top."""

import torch
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from dbnet_mm.models.building import build
from dbnet_mm.models.interfaces import RegionPathway
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.regions.backbones import Backbone
from dbnet_mm.models.regions.extras import BoxRefiner, ContextFusion
from dbnet_mm.models.structures import ImageBatch, Regions
from dbnet_mm.ops.boxes import Boxes, clip_boxes, take
from dbnet_mm.ops.roi import align_regions, max_pool_regions
from dbnet_mm.utils.errors import InputError

_POOLINGS = {"max": max_pool_regions, "align": align_regions}
_POOLED_ELEMENTS = 1 << 27  # at a time in inference, which bounds its memory
_NEEDS_BOXES = (
    "This model has no proposal network, so it needs boxes: give --proposals to train and test, "
    "or boxes= to PhraseInferencer."
)


@MODELS.register_module()
class ConvRegionPathway(RegionPathway):
    """Region features from a convolutional backbone.

    Args:
        backbone: config of a ``VGGBackbone`` or a ``ResNetBackbone``.
        rpn: config of a ``RegionProposalNetwork``. Without one, boxes must be given.
        pooling: 'max' is the paper's RoI pooling; 'align' is RoIAlign.
        context: mix each box's position and the whole image into its feature.
        refine: regress the RPN's boxes once more from their features.
    """

    def __init__(
        self,
        backbone: dict,
        rpn: dict | None = None,
        pooling: str = "max",
        context: bool = False,
        refine: bool = False,
    ) -> None:
        super().__init__()
        if pooling not in _POOLINGS:
            raise InputError(f"pooling must be 'max' or 'align', not {pooling!r}.")
        self.backbone: Backbone = build(backbone)
        self.out_channels = self.backbone.out_channels
        self.pool = _POOLINGS[pooling]
        trunk = {"in_channels": self.backbone.trunk_channels, "stride": self.backbone.stride}
        self.rpn = build(rpn, **trunk) if rpn else None
        self.context = ContextFusion(self.out_channels) if context else None
        self.refiner = BoxRefiner(self.out_channels) if refine else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def init_weights(self) -> None:
        self.backbone.init_weights()

    def _training_trunk(self, images: ImageBatch) -> Tensor:
        """A portrait beside a landscape is a third padding, which a CPU is faster without."""
        pixels, stride = images.pixels, self.backbone.stride
        if not pixels.is_cpu or (images.sizes == images.sizes[0]).all():
            return self.backbone.trunk(pixels)
        height, width = (-(-side // stride) for side in pixels.shape[2:])
        maps = []
        for image, (w, h) in zip(
            pixels.split(1), (images.sizes / stride).ceil().int().tolist(), strict=True
        ):
            own = image[..., : h * stride, : w * stride].contiguous(
                memory_format=torch.channels_last
            )
            maps.append(F.pad(self.backbone.trunk(own), (0, width - w, 0, height - h)))
        return torch.cat(maps)

    def _features(self, feature_map: Tensor, boxes: Tensor) -> Tensor:
        size, stride = self.backbone.pool_size, self.backbone.stride
        step = max(_POOLED_ELEMENTS // (len(boxes) * self.backbone.trunk_channels * size**2), 1)
        whole = self.training or torch.onnx.is_in_onnx_export()
        features = [
            self.backbone.top(self.pool(feature_map, part, size, stride))
            for part in ([boxes] if whole else boxes.split(step, 1))
        ]
        return torch.cat([f.reshape(len(boxes), -1, self.out_channels) for f in features], 1)

    def _describe(self, feature_map: Tensor, sizes: Tensor, boxes: Boxes) -> Regions:
        inside = clip_boxes(boxes.xyxy, sizes)
        if self.context is None:
            return Regions(boxes.xyxy, self._features(feature_map, inside), boxes.valid)
        image = torch.cat([torch.zeros_like(sizes), sizes], 1)[:, None]
        features = self._features(feature_map, torch.cat([image, inside], 1))
        features = self.context(features[:, 1:], features[:, :1], inside, sizes)
        return Regions(boxes.xyxy, features, boxes.valid)

    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        feature_map = self.backbone.trunk(images.pixels)
        if boxes is not None:
            return self._describe(feature_map, images.sizes, boxes)
        if self.rpn is None:
            raise InputError(_NEEDS_BOXES)
        proposals = self.rpn.propose(self.rpn(feature_map, images.sizes), images.sizes)
        regions = self._describe(feature_map, images.sizes, proposals)
        if self.refiner is not None:
            regions = regions._replace(boxes=self.refiner(regions, images.sizes))
        return regions

    def training_regions(
        self, images: ImageBatch, proposals: Boxes | None, truths: Boxes, sampler: RegionTextSampler
    ) -> tuple[Regions, dict[str, Tensor]]:
        feature_map = self._training_trunk(images)
        losses = {}
        if self.rpn is not None:
            outputs = self.rpn(feature_map, images.sizes)
            losses = self.rpn.losses(outputs, truths)
            proposals = proposals or self.rpn.propose(outputs, images.sizes)
        if proposals is None:
            raise InputError(_NEEDS_BOXES)
        index, valid = sampler.sample_regions(proposals.valid, truths.valid)
        boxes = take(torch.cat([proposals.xyxy, truths.xyxy], 1), index)
        regions = self._describe(feature_map, images.sizes, Boxes(boxes, valid))
        if self.refiner is not None:
            losses["loss_refine"] = self.refiner.loss(regions, truths)
        return regions, losses
