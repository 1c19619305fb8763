"""Training a ``PixelRefiner``. Shapes are named as in ``dbnet_mm.models.regions.refiner``.

It learns apart from the adapter, from annotated boxes with their sides moved at random. The adapter
soon fits its training photos, so its own mistakes there would teach nothing. Random numbers are
drawn on the CPU, so that a seed gives one run on any device.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from dbnet_mm.models.objective.assigner import RegionTextAssigner
from dbnet_mm.models.regions.refiner import PixelRefiner, box_sides
from dbnet_mm.models.structures import IGNORED, PhraseBatch, Regions, Truths
from dbnet_mm.ops.boxes import Boxes, pairwise_iou, take
from dbnet_mm.ops.tensors import masked_mean, to_device

_JITTER, _MOST_JITTER = (0.03, 0.15), 0.28  # the range of a box's spread, in shares of its sides
_RARITY = 0.5  # a box is drawn by this power of 1 / the boxes of its phrase in the photo
_PROPOSED_SHARE, _PROPOSED_RANKS = 0.2, 150  # crops of the pathway's first regions, as negatives
_BRIGHTNESS, _TINT = 0.2, 0.1
_WRONG_IOU, _RIGHT_IOU = 0.35, 0.7  # the target rises from 0 to 1 between these
_SIDE_WEIGHT, _CLASS_WEIGHT = 10.0, 0.3


def _shaken_boxes(truths: Truths, count: int) -> tuple[Boxes, Tensor]:
    """``count`` annotated boxes a photo with their sides moved, and the moves that undo it."""
    valid = truths.objects.valid
    alike = ((truths.phrases[:, :, None] == truths.phrases[:, None]) & valid[:, None]).sum(2)
    log_odds = (-_RARITY * alike.clamp(min=1).log()).where(valid, -torch.inf)
    noise = to_device(torch.rand(len(valid), count, valid.shape[1]), valid.device)
    drawn = (log_odds[:, None] - (-noise.log()).log()).argmax(2)  # Gumbel's way to draw by odds
    true = take(truths.boxes, drawn)
    spread = torch.empty(len(valid), count, 1).uniform_(*_JITTER)
    jitter = (spread * torch.randn(true.shape)).clamp(-_MOST_JITTER, _MOST_JITTER)
    shaken = true + to_device(jitter, true.device) * box_sides(true)
    return Boxes(shaken, take(valid, drawn)), (true - shaken) / box_sides(shaken).clamp(min=1e-6)


def _proposed_boxes(regions: Regions, count: int) -> Boxes:
    """``count`` regions a photo, the first ones more often."""
    draws = to_device(torch.rand(len(regions.boxes), count), regions.boxes.device)
    drawn = (draws**2 * min(_PROPOSED_RANKS, regions.boxes.shape[1])).long()
    return Boxes(take(regions.boxes, drawn), take(regions.valid, drawn))


def augment(crops: Tensor, moves: Tensor) -> tuple[Tensor, Tensor]:
    """Mirror, turn and tint each of the crops (B, K, 3, S, S), with its moves (B, K, 4)."""
    coins, gains = to_device(torch.rand(*moves.shape[:2], 7), moves.device).split([3, 4], 2)
    is_transposed, is_turned, is_mirrored = (coins < 0.5).unbind(2)

    def choose(mask: Tensor, new_crops: Tensor, *sides: Tensor) -> tuple[Tensor, Tensor]:
        new_moves = torch.stack(sides, 2).where(mask[..., None], moves)
        return new_crops.where(mask[..., None, None, None], crops), new_moves

    left, top, right, bottom = moves.unbind(2)
    crops, moves = choose(is_transposed, crops.mT, top, left, bottom, right)
    left, top, right, bottom = moves.unbind(2)
    crops, moves = choose(is_turned, crops.flip(3, 4), -right, -bottom, -left, -top)
    left, top, right, bottom = moves.unbind(2)
    crops, moves = choose(is_mirrored, crops.flip(4), -right, top, -left, bottom)

    gains = 2 * gains[..., None, None] - 1
    return crops * (1 + _BRIGHTNESS * gains[:, :, :1] + _TINT * gains[:, :, 1:]), moves


def refiner_losses(
    refiner: PixelRefiner,
    assigner: RegionTextAssigner,
    images: Sequence[Tensor],
    sizes: Tensor,
    regions: Regions,
    weights: Tensor,
    truths: Truths,
    phrases: PhraseBatch,
) -> dict[str, Tensor]:
    """The losses on the sides, and on the phrases' ``weights`` (T, A) for its channels.

    Args:
        images, sizes: the RGB photos, shrunk or not, and their original widths and heights (B, 2).
        regions: the pathway's own, best first.
    """
    others = round(_PROPOSED_SHARE * refiner.training_crops)
    shaken, wanted = _shaken_boxes(truths, refiner.training_crops - others)
    columns = zip(shaken, _proposed_boxes(regions, others), strict=True)
    boxes = Boxes(*(torch.cat(pair, 1) for pair in columns))
    crops = refiner.crops(images, boxes.xyxy / sizes.repeat(1, 2)[:, None])
    crops, wanted = augment(crops, F.pad(wanted, (0, 0, 0, others)))
    moves, channels = refiner(crops)
    side_errors = (moves - wanted).abs().mean(2)[:, : shaken.valid.shape[1]]

    owns = truths.phrases[..., None] == torch.arange(len(weights), device=weights.device)
    owns &= truths.objects.valid[..., None]  # (B, G, T)
    overlap = (owns[..., None] * pairwise_iou(truths.boxes, boxes.xyxy)[:, :, None]).amax(1)
    targets = ((overlap - _WRONG_IOU) / (_RIGHT_IOU - _WRONG_IOU)).clamp(0, 1)
    is_known = assigner.assign(boxes, truths, phrases, targets > 0) != IGNORED
    errors = F.binary_cross_entropy_with_logits(weights @ channels.mT, targets, reduction="none")
    return {
        "loss_sides": _SIDE_WEIGHT * masked_mean(side_errors, shaken.valid),
        "loss_content": _CLASS_WEIGHT * masked_mean(errors.where(is_known, 0).sum(1), boxes.valid),
    }
