"""Several image towers as one region pathway.

A sum of dot products is a dot product. So the towers' features are laid side by side, and
``ComposedTextEncoder`` lays their classifiers side by side in the same order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from dbnet_mm.models.interfaces import RegionPathway
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.pretrained import build_towers, files_of_towers
from dbnet_mm.models.structures import ImageBatch, Regions
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.text.wordings import PLACES

_SIDE = 1 / 3  # of the photo: a box whose centre is in this band is wholly "on the left"
_MIDDLE = 0.05  # to each side of the photo's centre


def place_channels(boxes: Tensor) -> Tensor:
    """(..., 5): minus how far each box is from each of ``PLACES``. All are shares of the photo.

    A channel is flat within its place. Otherwise any faint box at the very edge would win.
    """
    x, y = ((boxes[..., :2] + boxes[..., 2:]) / 2).unbind(-1)
    beyond = x - _SIDE, 1 - x - _SIDE, y - _SIDE, 1 - y - _SIDE, (x - 0.5).abs() - _MIDDLE
    return -torch.stack(beyond, -1).clamp(min=0)


@MODELS.register_module()
class ComposedRegionPathway(RegionPathway):
    """The first tower proposes the boxes, and all of them describe those.

    Args:
        towers: configs of region pathways.
        place_weight: the length of the last channels, which say where a box is. 0 adds none.
        pretrained: set by a model folder, to where it keeps the towers' files.
    """

    towers: Any  # a ModuleList of region pathways

    def __init__(
        self, towers: Sequence[dict], place_weight: float = 0.0, pretrained: str | None = None
    ) -> None:
        super().__init__()
        self.add_module("towers", nn.ModuleList(build_towers(towers, pretrained)))
        self.place_weight = place_weight
        self.out_channels = sum(tower.out_channels for tower in self.towers)
        self.out_channels += len(PLACES) if place_weight else 0

    @property
    def needs_boxes(self) -> bool:
        return self.towers[0].needs_boxes

    def init_weights(self) -> None:
        for tower in self.towers:
            tower.init_weights()

    def files(self) -> dict[str, bytes]:
        return files_of_towers(self.towers)

    def relocate(self, features: Tensor, boxes: Tensor) -> Tensor:
        if not self.place_weight:
            return features
        places = self.place_weight * place_channels(boxes)
        return torch.cat([features[..., : -len(PLACES)], places.to(features.dtype)], -1)

    def _add_channels(self, images: ImageBatch, regions: Regions) -> Regions:
        """Extend the first tower's regions with what the others say of their boxes."""
        boxes = Boxes(regions.boxes.detach(), regions.valid)
        parts = [regions.features, *(tower(images, boxes).features for tower in self.towers[1:])]
        if self.place_weight:
            parts.append(self.place_weight * place_channels(images.to_shares(boxes.xyxy)))
        return regions._replace(features=torch.cat([part.float() for part in parts], 2))

    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        return self._add_channels(images, self.towers[0](images, boxes))

    def training_regions(
        self, images: ImageBatch, proposals: Boxes | None, truths: Boxes, sampler: RegionTextSampler
    ) -> tuple[Regions, dict[str, Tensor]]:
        regions, losses = self.towers[0].training_regions(images, proposals, truths, sampler)
        return self._add_channels(images, regions), losses
