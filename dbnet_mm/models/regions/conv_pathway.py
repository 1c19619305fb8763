"""The paper's region pathway: one pass over the image, RoI pooling, and a top for each region."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.building import build
from dbnet_mm.models.interfaces import RegionPathway
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.regions.backbones import BackboneWithTop
from dbnet_mm.models.regions.extras import BoxRefiner, ContextFusion
from dbnet_mm.models.regions.levels import Level, measure_levels, pooled_levels, run_in_turn
from dbnet_mm.models.regions.roi_extractors import RoIPoolExtractor, pool_boxes
from dbnet_mm.models.structures import ImageBatch, Regions, places_by_key
from dbnet_mm.ops.boxes import Boxes, clip_boxes, join_boxes, take
from dbnet_mm.utils.errors import InputError

_POOLED_ELEMENTS = 1 << 27  # at a time in inference, which bounds its memory
_NEEDS_BOXES = (
    "This model has no proposal network, so it needs boxes: give --proposals to train and test, "
    "or boxes= to PhraseInferencer."
)


def _build_extractor(config: dict, levels: list[Level], size: int) -> tuple[Any, int]:
    """The RoI extractor over ``levels``, and the side of what it pools: ``size``, unless set."""
    channels = levels[0].channels
    if config.get("out_channels", channels) != channels:
        raise InputError(f"roi_extractor.out_channels must be {channels}, as in the feature maps.")
    defaults = {"out_channels": channels, "featmap_strides": [level.stride for level in levels]}
    if "roi_layer" not in config:
        return build(config, output_size=size, **defaults), config.get("output_size", size)

    layer = {"output_size": size, **config["roi_layer"]}
    if layer["type"] == "RoIAlign" and layer.get("pool_mode", "avg") == "avg":
        layer.setdefault("use_torchvision", True)  # mmcv-lite has no kernel of its own
    return build({**config, "roi_layer": layer}, **defaults), layer["output_size"]


@MODELS.register_module()
class ConvRegionPathway(RegionPathway):
    """Region features from a backbone of ours or of mmdet's.

    Each part is given as a config. Channel counts and strides that follow from the earlier parts
    may be left out.

    Args:
        backbone: ``VGGBackbone``, ``ResNetBackbone``, or any mmdet backbone.
        neck: such as mmdet's ``FPN``.
        rpn: a ``RegionProposalNetwork``. Without one, boxes must be given.
        roi_extractor: ``RoIPoolExtractor``, which is the paper's and the default,
            ``RoIAlignExtractor``, or mmdet's ``SingleRoIExtractor``.
        top: turns a pooled region into its feature. By default our backbones use their own last
            layers, and any other backbone, or one with a neck, gets a ``LinearTop``.
        context: mix each box's position and the whole image into its feature.
        refine: regress the RPN's boxes once more from their features.
        init_cfg: as in mmdet. The parts may have their own.
    """

    def __init__(
        self,
        backbone: dict,
        neck: dict | None = None,
        rpn: dict | None = None,
        roi_extractor: dict | None = None,
        top: dict | None = None,
        context: bool = False,
        refine: bool = False,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.backbone = build(backbone)
        self.neck = build(neck) if neck else None
        is_plain = isinstance(self.backbone, BackboneWithTop) and self.neck is None
        self.levels = [self.backbone.level] if is_plain else measure_levels(self._trunk)

        roi_extractor = roi_extractor or {"type": RoIPoolExtractor.__name__}
        self._pooled = pooled_levels(self.levels, roi_extractor.get("featmap_strides"))
        pooled = [self.levels[i] for i in self._pooled]
        channels = pooled[0].channels

        # The RPN shares its layers between maps, so it reads those of one width.
        self._searched = [i for i, level in enumerate(self.levels) if level.channels == channels]
        strides = [self.levels[i].stride for i in self._searched]
        self.rpn = build(rpn, in_channels=channels, strides=strides) if rpn else None

        usual_size = self.backbone.pool_size if is_plain else 7
        self.roi_extractor, size = _build_extractor(roi_extractor, pooled, usual_size)
        height, width = (size, size) if isinstance(size, int) else size
        self._pooled_elements = channels * height * width
        if is_plain and top is None:
            self.backbone.require_pool_size((height, width))
            self.top = None
        else:
            self.top = build(top or {"type": "LinearTop"}, in_features=self._pooled_elements)
        self.out_channels = (self.backbone if self.top is None else self.top).out_channels

        self.context = ContextFusion(self.out_channels) if context else None
        self.refiner = BoxRefiner(self.out_channels) if refine else None
        for layer in self.modules():
            if type(layer) is nn.Conv2d:  # some of mmcv's subclasses need the usual memory order
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @property
    def _trunk(self) -> list[nn.Module]:
        """The parts that see the whole image."""
        return [self.backbone] if self.neck is None else [self.backbone, self.neck]

    @property
    def needs_boxes(self) -> bool:
        return self.rpn is None

    def init_weights(self) -> None:
        """Every part sets its own weights, as in mmdet."""
        BaseModule.init_weights(self)

    def feature_maps(self, pixels: Tensor) -> list[Tensor]:
        """From (B, 3, H, W) to one map for each of ``levels``."""
        return run_in_turn(self._trunk, pixels)

    def _training_maps(self, images: ImageBatch) -> list[Tensor]:
        """Each image's maps as they would be without its batch, whose padding changes them."""
        groups = places_by_key(images.shapes)
        if len(groups) <= 1:
            return self.feature_maps(images.pixels)
        per_image = {}
        for members in groups:
            height, width = images.shapes[members[0]]
            own = torch.stack([images.pixels[index, :, :height, :width] for index in members])
            maps = self.feature_maps(own.contiguous(memory_format=torch.channels_last))
            for index, *levels in zip(members, *(m.split(1) for m in maps), strict=True):
                per_image[index] = levels
        in_order = (per_image[index] for index in sorted(per_image))
        return [_pad_and_join(level) for level in zip(*in_order, strict=True)]

    def _features(self, maps: list[Tensor], boxes: Tensor) -> Tensor:
        """From boxes (B, R, 4) to (B, R, D)."""
        top = self.backbone.top if self.top is None else self.top
        maps = [maps[i] for i in self._pooled]
        if self.training or torch.onnx.is_in_onnx_export():
            parts = [boxes]
        else:
            step = max(_POOLED_ELEMENTS // (len(boxes) * self._pooled_elements), 1)
            parts = list(boxes.split(step, 1))
        features = [top(pool_boxes(self.roi_extractor, maps, part)) for part in parts]
        return torch.cat([f.reshape(len(boxes), -1, f.shape[-1]) for f in features], 1)

    def _features_with_image(
        self, maps: list[Tensor], boxes: Tensor, sizes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The features (B, R, D) of ``boxes``, and (B, 1, D) of a box around the whole image."""
        whole_image = torch.cat([torch.zeros_like(sizes), sizes], 1)[:, None]
        features = self._features(maps, torch.cat([whole_image, boxes], 1))
        return features[:, 1:], features[:, :1]

    def _describe(self, maps: list[Tensor], sizes: Tensor, boxes: Boxes) -> Regions:
        inside = clip_boxes(boxes.xyxy, sizes)
        if self.context is None:
            return Regions(boxes.xyxy, self._features(maps, inside), boxes.valid)
        features = self.context(*self._features_with_image(maps, inside, sizes), inside, sizes)
        return Regions(boxes.xyxy, features, boxes.valid)

    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        if boxes is not None:
            return self._describe(self.feature_maps(images.pixels), images.sizes, boxes)
        return self._own_regions([images])[0]

    def forward_groups(
        self, groups: Sequence[ImageBatch], boxes: Sequence[Boxes | None]
    ) -> list[Regions]:
        if len(groups) == 1 or boxes[0] is not None or groups[0].pixels.is_cpu:
            return super().forward_groups(groups, boxes)
        return self._own_regions(groups)

    def _own_regions(self, groups: Sequence[ImageBatch]) -> list[Regions]:
        """The RPN's regions. The groups share one NMS, since each would wait for a GPU."""
        if self.rpn is None:
            raise InputError(_NEEDS_BOXES)
        trunks = [self.feature_maps(images.pixels) for images in groups]
        candidates = []
        for images, maps in zip(groups, trunks, strict=True):
            outputs = self.rpn([maps[i] for i in self._searched], images.sizes)
            candidates.append(self.rpn.candidates_of(outputs, images.sizes))
        proposals = self.rpn.suppress(join_boxes(candidates))

        encoded, first = [], 0
        for images, maps in zip(groups, trunks, strict=True):
            rows = slice(first, first + images.sizes.shape[0])
            first = rows.stop
            own = Boxes(proposals.xyxy[rows], proposals.valid[rows])
            regions = self._describe(maps, images.sizes, own)
            if self.refiner is not None:
                regions = regions._replace(boxes=self.refiner(regions))
            encoded.append(regions)
        return encoded

    def training_regions(
        self, images: ImageBatch, proposals: Boxes | None, truths: Boxes, sampler: RegionTextSampler
    ) -> tuple[Regions, dict[str, Tensor]]:
        maps = self._training_maps(images)
        losses = {}
        if self.rpn is not None:
            outputs = self.rpn([maps[i] for i in self._searched], images.sizes)
            losses = self.rpn.losses(outputs, truths)
            proposals = proposals or self.rpn.propose(outputs, images.sizes)
        if proposals is None:
            raise InputError(_NEEDS_BOXES)
        index, valid = sampler.sample_regions(proposals.valid, truths.valid)
        boxes = take(torch.cat([proposals.xyxy, truths.xyxy], 1), index)
        regions = self._describe(maps, images.sizes, Boxes(boxes, valid))
        if self.refiner is not None:
            losses["loss_refine"] = self.refiner.loss(regions, truths)
        return regions, losses


def _pad_and_join(maps: tuple[Tensor, ...]) -> Tensor:
    """From B maps (1, C, h, w) of different sizes to one (B, C, H, W)."""
    height, width = max(m.shape[2] for m in maps), max(m.shape[3] for m in maps)
    return torch.cat([F.pad(m, (0, width - m.shape[3], 0, height - m.shape[2])) for m in maps])
