"""A small network after a frozen region pathway, which learns the objects of one domain.

It only adds channels, so a phrase that it was not taught keeps its scores. Shapes are named as in
``dbnet_mm.ops``; the pathway has D channels and the adapter adds A.
"""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.building import build
from dbnet_mm.models.regions.refiner import PixelRefiner, box_sides
from dbnet_mm.models.structures import IGNORED, POSITIVE, Regions
from dbnet_mm.ops.boxes import clip_boxes, take
from dbnet_mm.utils.errors import InputError

_SIZE_WEIGHT = 4.0  # two channels must be heard among hundreds
_LEAST_SIZE = 1e-3  # of the photo
_STEP = 0.1  # an output of 1 moves a side by this share of the box
_MOST_MOVE = 0.45  # so that no box turns inside out
_PRIOR = -4.0  # the logit that a region is a taught object, before training
_SURE = 0.1  # from this probability on, a box is moved all the way


@MODELS.register_module()
class RegionAdapter(nn.Module):
    """Gives each region more channels, a better box, and the odds that it is a taught object.

    Those odds are its last channel. Likely regions go first, where an index keeps them, and
    unlikely ones keep their boxes.

    Args:
        region_channels: the detector supplies it.
        reads: (count, weight) for runs of the pathway's channels, from the first. By default all,
            at weight 1. Leave out channels that ``relocate`` changes.
        hidden_channels, out_channels: its width, and A.
        dropout: on the channels that it reads, with one mask a photo.
        loss_weight: of the loss on those odds.
        refiner: config of a ``PixelRefiner``, whose channels come before these A.
    """

    centre: Tensor
    gain: Tensor

    def __init__(
        self,
        region_channels: int,
        reads: Sequence[tuple[int, float]] | None = None,
        hidden_channels: int = 128,
        out_channels: int = 64,
        dropout: float = 0.3,
        loss_weight: float = 0.3,
        refiner: dict | None = None,
    ) -> None:
        super().__init__()
        runs = reads or [(region_channels, 1.0)]
        self.read_channels = sum(count for count, _ in runs)
        if self.read_channels > region_channels:
            raise InputError(
                f"The adapter reads {self.read_channels} channels, but regions have "
                f"{region_channels}. Change model.adapter.reads."
            )
        self.weights = [w for count, w in (*runs, (2, _SIZE_WEIGHT)) for _ in range(count)]
        self.out_channels, self.dropout, self.loss_weight = out_channels, dropout, loss_weight
        self.register_buffer("centre", torch.zeros(len(self.weights)))
        self.register_buffer("gain", torch.zeros(len(self.weights)))  # zero until it is measured
        self.hidden = nn.Linear(len(self.weights), hidden_channels)
        self.channels = nn.Linear(hidden_channels, out_channels - 1)
        self.box_head, self.objectness = (
            nn.Linear(hidden_channels, 4),
            nn.Linear(hidden_channels, 1),
        )
        for parameter in (*self.box_head.parameters(), self.objectness.weight):
            nn.init.zeros_(parameter)
        nn.init.constant_(self.objectness.bias, _PRIOR)
        self.refiner: PixelRefiner | None = build(refiner) if refiner else None
        if self.refiner:
            self.out_channels += self.refiner.out_channels

    def init_weights(self) -> None:
        if self.refiner:
            self.refiner.init_weights()

    def inputs(self, regions: Regions, sizes: Tensor) -> Tensor:
        """What it reads of each region, with the box's size. ``sizes`` (B, 2) are the photos'."""
        shares = (regions.boxes[..., 2:] - regions.boxes[..., :2]) / sizes[:, None]
        features = regions.features[..., : self.read_channels].float()
        return torch.cat([features, shares.clamp(min=_LEAST_SIZE).log()], 2)

    def standardize(self, inputs: Tensor) -> None:
        """Set each channel's centre and scale from a sample (N, C) of :meth:`inputs`."""
        spread = inputs.std(0, correction=0)
        self.centre.copy_(inputs.mean(0))
        self.gain.copy_(spread.new_tensor(self.weights) / (spread + 0.01 * spread.mean() + 1e-6))

    def forward(
        self,
        regions: Regions,
        sizes: Tensor,
        keep_boxes: bool = False,
        images: Sequence[Tensor] = (),
    ) -> Regions:
        """Regions with ``out_channels`` more. With ``keep_boxes``, their boxes and order stay.

        A refiner needs the RGB ``images``. It trains apart, so in training its channels are zero.
        """
        gain = self.gain.expand(len(sizes), 1, -1)
        gain = F.dropout(gain, self.dropout, self.training)
        hidden = F.gelu(self.hidden((self.inputs(regions, sizes) - self.centre) * gain))
        odds = self.objectness(hidden)
        chance, boxes = odds.sigmoid(), regions.boxes
        if not keep_boxes:
            boxes = self._moved(boxes, _STEP * self.box_head(hidden), chance, sizes)

        content = odds.new_zeros(*odds.shape[:2], self.refiner.out_channels if self.refiner else 0)
        if self.refiner and not self.training:
            shares = boxes / sizes.repeat(1, 2)[:, None]
            moves, content = self.refiner.look(images, shares, chance[..., 0] * regions.valid)
            if not keep_boxes:
                boxes = self._moved(boxes, moves, chance, sizes)
        parts = [regions.features.float(), content, self.channels(hidden), odds]
        features = torch.cat([part for part in parts if part.shape[2]], 2)
        if keep_boxes or self.training:
            return Regions(boxes, features, regions.valid)
        # The pathway's order is worth 0.5 for its first region and 0.05 for the seventieth.
        merit = chance[..., 0] + 4 / (8 + torch.arange(odds.shape[1], device=odds.device))
        order = (merit * regions.valid).argsort(dim=1, descending=True)
        return Regions(*(take(column, order) for column in (boxes, features, regions.valid)))

    def _moved(self, boxes: Tensor, moves: Tensor, chance: Tensor, sizes: Tensor) -> Tensor:
        """When detecting, unlikely boxes (by ``chance``) stay, and none leaves its photo."""
        change = moves.clamp(-_MOST_MOVE, _MOST_MOVE) * box_sides(boxes)
        if self.training:
            return boxes + change
        return clip_boxes(boxes + change * (chance / _SURE).clamp(max=1), sizes)

    def loss(self, regions: Regions, labels: Tensor) -> Tensor:
        """Cross-entropy on the odds, by the object, given the assigner's ``labels`` (B, T, R)."""
        is_object, is_known = (labels == POSITIVE).any(1), (labels != IGNORED).any(1)
        errors = F.binary_cross_entropy_with_logits(
            regions.features[..., -1], is_object.float(), reduction="none"
        )
        return self.loss_weight * errors.where(is_known, 0).sum() / is_object.sum().clamp(min=1)
