"""A region proposal network that works on a whole batch at once.

Shapes are named as in ``dbnet_mm.ops``, and A counts the anchors of all feature maps.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.registry import MODELS, TASK_UTILS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.interfaces import Component
from dbnet_mm.ops.boxes import Boxes, apply_deltas, box_deltas, clip_boxes, pairwise_iou, take
from dbnet_mm.ops.nms import nms_per_image
from dbnet_mm.ops.tensors import masked_mean

_POSITIVE_IOU, _NEGATIVE_IOU = 0.7, 0.3
_MIN_SIDE = 1.0


class AnchorOutputs(NamedTuple):
    anchors: Tensor  # (A, 4)
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, 4)
    inside: Tensor  # (B, A), False where the anchor sits on padding


def _sizes_per_map(sizes: Sequence[int], maps: int) -> list[Sequence[int]]:
    share, left_over = divmod(len(sizes), maps)
    if left_over:
        return [sizes] * maps
    return [sizes[i * share : (i + 1) * share] for i in range(maps)]


@torch.no_grad()
def label_anchors(anchors: Tensor, inside: Tensor, truths: Boxes) -> tuple[Tensor, Tensor, Tensor]:
    """Faster R-CNN's rule, for anchors (A, 4) of which ``inside`` (B, A) are on the image.

    An anchor is positive from IoU 0.7 up, or if it is an annotated box's best; negative below 0.3;
    and otherwise ignored.

    Returns:
        The masks of positives and of negatives (B, A), and each anchor's nearest box (B, A, 4).
    """
    overlaps = pairwise_iou(truths.xyxy, anchors[None])  # (B, G, A)
    overlaps *= truths.valid[:, :, None] & inside[:, None]
    best, nearest = overlaps.max(1)
    is_best_for_a_truth = (overlaps >= overlaps.amax(2, keepdim=True).clamp(min=1e-6)).any(1)
    positive = (best >= _POSITIVE_IOU) | is_best_for_a_truth
    negative = (best < _NEGATIVE_IOU) & inside & ~positive
    return positive, negative, take(truths.xyxy, nearest)


@MODELS.register_module()
class RegionProposalNetwork(Component):
    """Faster R-CNN's RPN, on one feature map or on a pyramid whose maps share its layers.

    Args:
        in_channels, strides: of the feature maps; the pathway supplies them.
        channels: of the hidden layer.
        sizes: of the anchors, in resized pixels, smallest first. They are dealt out evenly to the
            maps, finest first. If that is not possible, every map gets them all.
        ratios: of the anchors' heights to their widths.
        candidates: boxes that enter NMS.
        nms_iou: its threshold.
        train_proposals, test_proposals: boxes kept after it.
        init_cfg: as in mmdet.
    """

    base_anchors: Tensor  # (maps, anchors of a cell, 4) those of each map's first cell

    def __init__(
        self,
        in_channels: int,
        strides: Sequence[int],
        channels: int = 512,
        sizes: Sequence[int] = (32, 64, 128, 256, 512),
        ratios: Sequence[float] = (0.5, 1.0, 2.0),
        candidates: int = 3000,
        nms_iou: float = 0.7,
        train_proposals: int = 1000,
        test_proposals: int = 500,
        init_cfg: dict | list[dict] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        self.strides, self.candidates, self.nms_iou = strides, candidates, nms_iou
        self.train_proposals, self.test_proposals = train_proposals, test_proposals
        shared = {"type": "AnchorGenerator", "center_offset": 0.5, "ratios": ratios}
        generators = [
            TASK_UTILS.build(shared | {"strides": [stride], "scales": [s / stride for s in own]})
            for stride, own in zip(strides, _sizes_per_map(sizes, len(strides)), strict=True)
        ]
        base_anchors = torch.stack([generator.base_anchors[0] for generator in generators])
        self.register_buffer("base_anchors", base_anchors, persistent=False)
        per_cell = base_anchors.shape[1]
        self.conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.objectness = nn.Conv2d(channels, per_cell, 1)
        self.regression = nn.Conv2d(channels, per_cell * 4, 1)
        for layer in (self.conv, self.objectness, self.regression):
            nn.init.normal_(layer.weight, std=0.01 if layer is self.conv else 0.001)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def _on_one_map(self, features: Tensor, level: int, sizes: Tensor) -> AnchorOutputs:
        hidden = self.conv(features).relu_()
        logits = self.objectness(hidden).permute(0, 2, 3, 1).flatten(1).float()
        deltas = self.regression(hidden).permute(0, 2, 3, 1).reshape(*logits.shape, 4).float()
        rows, columns = (torch.arange(side, device=logits.device) for side in features.shape[2:])
        y, x = torch.meshgrid(rows, columns, indexing="ij")
        shifts = torch.stack([x, y, x, y], -1).reshape(-1, 1, 4) * self.strides[level]
        anchors = (shifts + self.base_anchors[level]).reshape(-1, 4)
        cell_corners = (anchors[:, :2] + anchors[:, 2:] - self.strides[level]) / 2
        inside = (cell_corners < sizes[:, None] - 0.5).all(-1)
        return AnchorOutputs(anchors, logits, deltas, inside)

    def forward(self, maps: Sequence[Tensor], sizes: Tensor) -> AnchorOutputs:
        """From a map (B, C, H, W) for each stride, and the images' widths and heights (B, 2)."""
        per_map = [self._on_one_map(features, level, sizes) for level, features in enumerate(maps)]
        anchors, logits, deltas, inside = zip(*per_map, strict=True)
        return AnchorOutputs(
            torch.cat(anchors), torch.cat(logits, 1), torch.cat(deltas, 1), torch.cat(inside, 1)
        )

    @torch.no_grad()
    def candidates_of(self, outputs: AnchorOutputs, sizes: Tensor) -> Boxes:
        """Each image's boxes before NMS, best first."""
        count = torch.sym_min(self.candidates, outputs.logits.shape[1])
        scores, best = outputs.logits.where(outputs.inside, -torch.inf).topk(count)
        boxes = clip_boxes(apply_deltas(outputs.anchors[best], take(outputs.deltas, best)), sizes)
        is_large = (boxes[..., 2:] - boxes[..., :2] >= _MIN_SIDE).all(-1)
        return Boxes(boxes, is_large & (scores > -torch.inf))

    def suppress(self, candidates: Boxes) -> Boxes:
        limit = self.train_proposals if self.training else self.test_proposals
        return nms_per_image(candidates, self.nms_iou, limit)

    def propose(self, outputs: AnchorOutputs, sizes: Tensor) -> Boxes:
        """Each image's boxes, best first."""
        return self.suppress(self.candidates_of(outputs, sizes))

    def losses(self, outputs: AnchorOutputs, truths: Boxes) -> dict[str, Tensor]:
        """Positive and negative anchors weigh half each, which is what sampling them aims at."""
        positive, negative, nearest = label_anchors(outputs.anchors, outputs.inside, truths)
        targets = box_deltas(outputs.anchors.expand_as(nearest), nearest, positive)
        entropy = F.binary_cross_entropy_with_logits(
            outputs.logits, positive.float(), reduction="none"
        )
        error = F.smooth_l1_loss(outputs.deltas, targets, reduction="none", beta=1 / 9).sum(-1)
        return {
            "loss_rpn_cls": (masked_mean(entropy, positive) + masked_mean(entropy, negative)) / 2,
            "loss_rpn_box": masked_mean(error, positive) / 2,
        }
