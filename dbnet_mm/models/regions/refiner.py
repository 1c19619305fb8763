"""A close look at the likeliest regions, in the photo's own pixels.

A tower's patch is 32 pixels wide, so its boxes are loose and small things are blurred. Here the
first stages of a ResNet see each box enlarged, with a margin. They find its four sides, and give it
a few channels that say what it holds.

Shapes are named as in ``dbnet_mm.ops``. Besides: K boxes of each photo are looked at, in crops of
S x S pixels and G x G cells, and each gets A channels.
"""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.regions.backbones import ResNetBackbone
from dbnet_mm.ops.boxes import take
from dbnet_mm.ops.resize import resize_bicubic
from dbnet_mm.ops.tensors import to_device
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.weights import load_weights, pretrained_weights

_MARGIN = 0.3  # of the box, on each side of its crop
_STRIDE = 4  # of the cells
_STAGE_CHANNELS = (64, 128, 256)
_WIDTH = 32
_GREY, _CONTRAST = 115.0, 58.0  # of ImageNet's photos
# Where a side is expected, in shares of the box: this near to the given one, and along its length.
_REACH, _HALF_LENGTH = 0.15, 0.45


def box_sides(boxes: Tensor) -> Tensor:
    """(..., 4): width, height, width, height. A side's move is a share of these."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return torch.cat([sides, sides], -1)


def cut_crops(pixels: Tensor, boxes: Tensor, size: int) -> Tensor:
    """(B, K, 3, S, S) from ``pixels`` (B, 3, H, W), around ``boxes`` (B, K, 4) in shares of those.

    What lies outside the photo is black.
    """
    places = (torch.arange(size, device=boxes.device) + 0.5) / size * (1 + 2 * _MARGIN) - _MARGIN
    low, high = (2 * boxes[..., None] - 1).chunk(2, dim=2)  # each (B, K, 2, 1): x, then y
    across, down = (low + places * (high - low)).unbind(2)
    grid = torch.stack(torch.broadcast_tensors(across[:, :, None], down[..., None]), 4)
    crops = F.grid_sample(pixels, grid.flatten(1, 2), align_corners=False)
    return crops.unflatten(2, (-1, size)).transpose(1, 2)


def _side_cells(cells: int) -> tuple[Tensor, Tensor]:
    """For each side, (4, G x G): the move that takes it to each cell, and that cell's log-prior."""
    steps = ((torch.arange(cells) + 0.5) / cells - 0.5) * (1 + 2 * _MARGIN)
    x, y = torch.meshgrid(steps, steps, indexing="xy")
    moves = torch.stack([x + 0.5, y + 0.5, x - 0.5, y - 0.5]).flatten(1)
    along = torch.stack([y, x, y, x]).flatten(1)
    return moves, -((moves / _REACH) ** 2) / 2 - (along / _HALF_LENGTH) ** 4


@MODELS.register_module()
class PixelRefiner(nn.Module):
    """Finds the sides of boxes, and describes their content. A ``RegionAdapter`` uses it.

    Args:
        pretrained: a ResNet-18, by Hugging Face name or file. Its stem and first stage stay frozen.
        stages: how many of its stages are used, from 1 to 3.
        photo_side: each photo is first squashed to a square of this side.
        crop_side: S, a multiple of 16.
        regions: K when detecting.
        training_crops: K when training.
        out_channels: A.
        move_share, score_share: how far it is believed about sides, and about content. The
            adapter has its own opinion of both, and their errors differ.
    """

    moves: Tensor
    prior: Tensor

    def __init__(
        self,
        pretrained: str | None = "timm/resnet18.a1_in1k",
        stages: int = 2,
        photo_side: int = 768,
        crop_side: int = 48,
        regions: int = 64,
        training_crops: int = 10,
        out_channels: int = 16,
        move_share: float = 0.5,
        score_share: float = 0.6,
    ) -> None:
        super().__init__()
        if stages not in (1, 2, 3) or crop_side < 32 or crop_side % 16:
            raise InputError("A refiner has 1 to 3 stages, and a crop_side of 32, 48, 64 or so on.")
        self.photo_side, self.crop_side, self.out_channels = photo_side, crop_side, out_channels
        self.regions, self.training_crops = regions, training_crops
        self.move_share, self.score_share = move_share, score_share
        self.pretrained, self.trunk = pretrained, ResNetBackbone(18)
        for unused in range(stages + 1, 5):
            delattr(self.trunk, f"layer{unused}")
        for part in (self.trunk.conv1, self.trunk.bn1, self.trunk.layer1):
            part.requires_grad_(False)

        cells, widths = crop_side // _STRIDE, _STAGE_CHANNELS[:stages]
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, _WIDTH, 1), nn.GroupNorm(4, _WIDTH)) for width in widths
        )
        self.places = nn.Parameter(torch.zeros(_WIDTH, cells, cells))
        self.mix = nn.Sequential(
            nn.ReLU(), nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1), nn.GroupNorm(4, _WIDTH), nn.ReLU()
        )
        self.side_maps = nn.Conv2d(_WIDTH, 4, 3, padding=1, bias=False)
        nn.init.zeros_(self.side_maps.weight)
        self.channels = nn.Linear(widths[-1], out_channels)
        for name, values in zip(("moves", "prior"), _side_cells(cells), strict=True):
            self.register_buffer(name, values, persistent=False)

    def init_weights(self) -> None:
        if self.pretrained is not None:
            published, own = pretrained_weights(self.pretrained), self.trunk.state_dict()
            used = {name: value for name, value in published.items() if name in own}
            load_weights(self.trunk, used, self.pretrained)

    def shrink(self, image: Tensor) -> Tensor:
        """A (3, H, W) uint8 photo as it is read here, in float32. A second call changes nothing."""
        pixels = image.permute(1, 2, 0)[None].permute(0, 3, 1, 2)  # the fast kernel's strides
        return resize_bicubic(pixels, (self.photo_side, self.photo_side), exact=False)[0]

    def crops(self, images: Sequence[Tensor], boxes: Tensor) -> Tensor:
        """(B, K, 3, S, S) of RGB photos, around ``boxes`` (B, K, 4) in shares of those."""
        crops = [
            cut_crops(self.shrink(to_device(image, boxes.device))[None], own[None], self.crop_side)
            for image, own in zip(images, boxes, strict=True)
        ]
        return torch.cat(crops)

    def forward(self, crops: Tensor) -> tuple[Tensor, Tensor]:
        """Each side's move (B, K, 4), in :func:`box_sides`, and the channels (B, K, A)."""
        trunk, x = self.trunk, (crops.flatten(0, 1) - _GREY) / _CONTRAST
        x = x.contiguous(memory_format=torch.channels_last)
        x = trunk.maxpool(trunk.bn1(trunk.conv1(x)).relu())
        merged: Tensor = self.places
        for stage, lateral in enumerate(self.laterals, 1):
            x = trunk.get_submodule(f"layer{stage}")(x)
            merged = merged + F.interpolate(lateral(x), self.places.shape[1:], mode="bilinear")
        # A side is the mean place of a heat map, which is finer than the cells.
        heat = (self.side_maps(self.mix(merged)).flatten(2) + self.prior).softmax(2)
        moves = ((heat - self.prior.softmax(1)) * self.moves).sum(2)
        edge = x.shape[2] // 4
        content = x[:, :, edge : x.shape[2] - edge, edge : x.shape[3] - edge].mean((2, 3))
        channels = self.channels(F.layer_norm(content, content.shape[1:]))
        return moves.unflatten(0, crops.shape[:2]), channels.unflatten(0, crops.shape[:2])

    def look(self, images: Sequence[Tensor], boxes: Tensor, merit: Tensor) -> tuple[Tensor, Tensor]:
        """Moves (B, R, 4) and channels (B, R, A), having seen the boxes of most ``merit`` (B, R).

        The other boxes stay, and get the mean channels of the last that were seen. In a crowd
        those are objects, so the rest of the crowd is not marked down.
        """
        seen = merit.topk(min(self.regions, merit.shape[1])).indices
        moves, channels = self(self.crops(images, take(boxes, seen)))
        usual = channels[:, 3 * seen.shape[1] // 4 :].mean(1, keepdim=True)

        def spread(values: Tensor) -> Tensor:
            zeros = values.new_zeros(*merit.shape, values.shape[2])
            return zeros.scatter(1, seen[..., None].expand_as(values), values)

        return self.move_share * spread(moves), self.score_share * (
            usual + spread(channels - usual)
        )
