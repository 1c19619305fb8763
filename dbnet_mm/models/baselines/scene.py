"""SCRC's view of a region: its feature, its place in the image, and the whole image's feature."""

import torch
from mmdet.registry import MODELS
from torch import Tensor

from dbnet_mm.models.regions.conv_pathway import ConvRegionPathway
from dbnet_mm.models.structures import Regions
from dbnet_mm.ops.boxes import Boxes, clip_boxes

PLACE_CHANNELS = 8


def places_of(boxes: Tensor, sizes: Tensor) -> Tensor:
    """(B, R, 8): the corners, centre, width and height of boxes in an image from -1 to 1."""
    corners = 2 * boxes / sizes.repeat(1, 2)[:, None] - 1
    first, last = corners.chunk(2, -1)
    return torch.cat([corners, (first + last) / 2, last - first], -1)


def split_scene(features: Tensor) -> tuple[Tensor, Tensor]:
    """A ``SceneRegionPathway``'s channels: the region's feature and place, and the image's."""
    own = (features.shape[-1] + PLACE_CHANNELS) // 2
    return features[..., :own], features[..., own:]


@MODELS.register_module()
class SceneRegionPathway(ConvRegionPathway):
    """A ``ConvRegionPathway`` with the same weights, whose D channels are followed by 8 + D more.

    Those are the box's place and the feature of a box around the whole image.
    """

    def __init__(
        self,
        backbone: dict,
        neck: dict | None = None,
        rpn: dict | None = None,
        roi_extractor: dict | None = None,
        top: dict | None = None,
    ) -> None:
        super().__init__(backbone, neck, rpn, roi_extractor, top)
        self.out_channels = 2 * self.out_channels + PLACE_CHANNELS

    def _describe(self, maps: list[Tensor], sizes: Tensor, boxes: Boxes) -> Regions:
        inside = clip_boxes(boxes.xyxy, sizes)
        own, image = self._features_with_image(maps, inside, sizes)
        features = torch.cat([own, places_of(inside, sizes), image.expand_as(own)], -1)
        return Regions(boxes.xyxy, features, boxes.valid)
