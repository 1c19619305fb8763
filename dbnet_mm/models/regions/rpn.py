"""A region proposal network that works on a whole batch at once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmdet.registry import MODELS, TASK_UTILS
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms

from dbnet_mm.ops.boxes import Boxes, clip_boxes, pad_boxes, pairwise_iou, take
from dbnet_mm.ops.reduce import masked_mean

_POSITIVE_IOU, _NEGATIVE_IOU = 0.7, 0.3
_MIN_SIDE = 1.0


class AnchorOutputs(NamedTuple):
    anchors: Tensor  # (A, 4)
    logits: Tensor  # (B, A)
    deltas: Tensor  # (B, A, 4)
    inside: Tensor  # (B, A), False where the anchor sits on padding


def box_deltas(coder: object, boxes: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
    """Regression targets (B, N, 4); zero outside ``mask``, where boxes may be empty."""
    unit = boxes.new_tensor([0, 0, 1, 1])
    boxes, targets = boxes.where(mask[..., None], unit), targets.where(mask[..., None], unit)
    return coder.encode(boxes, targets)  # type: ignore[attr-defined]


@MODELS.register_module()
class RegionProposalNetwork(nn.Module):
    """Faster R-CNN's RPN on one feature map.

    Args:
        in_channels, stride: of the feature map; the pathway supplies them.
        channels: of the hidden layer.
        sizes, ratios: of the anchors, with sizes in resized pixels.
        candidates: boxes that enter NMS.
        nms_iou: its threshold.
        train_proposals, test_proposals: boxes kept after it.
    """

    def __init__(
        self,
        in_channels: int,
        stride: int,
        channels: int = 512,
        sizes: Sequence[int] = (32, 64, 128, 256, 512),
        ratios: Sequence[float] = (0.5, 1.0, 2.0),
        candidates: int = 3000,
        nms_iou: float = 0.7,
        train_proposals: int = 1000,
        test_proposals: int = 500,
    ) -> None:
        super().__init__()
        self.stride, self.candidates, self.nms_iou = stride, candidates, nms_iou
        self.train_proposals, self.test_proposals = train_proposals, test_proposals
        anchors = {"strides": [stride], "ratios": ratios, "scales": [s / stride for s in sizes]}
        self.anchors = TASK_UTILS.build({"type": "AnchorGenerator", "center_offset": 0.5} | anchors)
        self.coder = TASK_UTILS.build({"type": "DeltaXYWHBBoxCoder"})
        self.conv = nn.Conv2d(in_channels, channels, 3, padding=1)
        self.objectness = nn.Conv2d(channels, len(sizes) * len(ratios), 1)
        self.regression = nn.Conv2d(channels, len(sizes) * len(ratios) * 4, 1)
        for layer in (self.conv, self.objectness, self.regression):
            nn.init.normal_(layer.weight, std=0.01 if layer is self.conv else 0.001)
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(self, features: Tensor, sizes: Tensor) -> AnchorOutputs:
        hidden = self.conv(features).relu_()
        logits = self.objectness(hidden).permute(0, 2, 3, 1).flatten(1).float()
        deltas = self.regression(hidden).permute(0, 2, 3, 1).reshape(*logits.shape, 4).float()
        anchors = self.anchors.single_level_grid_priors(features.shape[2:], 0, device=logits.device)
        cell_corners = (anchors[:, :2] + anchors[:, 2:] - self.stride) / 2
        inside = (cell_corners < sizes[:, None] - 0.5).all(-1)
        return AnchorOutputs(anchors, logits, deltas, inside)

    @torch.no_grad()
    def propose(self, outputs: AnchorOutputs, sizes: Tensor) -> Boxes:
        """Each image's boxes, best first."""
        count = torch.sym_min(self.candidates, outputs.logits.shape[1])
        scores, best = outputs.logits.where(outputs.inside, -torch.inf).topk(count)
        boxes = self.coder.decode(
            outputs.anchors[best].flatten(0, 1), take(outputs.deltas, best).flatten(0, 1)
        )
        boxes = clip_boxes(boxes.reshape(*best.shape, 4), sizes)
        usable = (boxes[..., 2:] - boxes[..., :2] >= _MIN_SIDE).all(-1) & (scores > -torch.inf)
        limit = self.train_proposals if self.training else self.test_proposals
        # Ranks stand in for scores, which tie often in bfloat16.
        ranks = -torch.arange(count, device=boxes.device).float()
        kept = []
        for candidates, ok in zip(boxes, usable, strict=True):
            candidates = candidates[ok]
            kept.append(candidates[nms(candidates, ranks[ok], self.nms_iou)[:limit]])
        return pad_boxes(kept)

    def losses(self, outputs: AnchorOutputs, truths: Boxes) -> dict[str, Tensor]:
        """Positive and negative anchors weigh half each, which is what sampling them aims at."""
        with torch.no_grad():
            overlaps = pairwise_iou(truths.xyxy, outputs.anchors[None])
            overlaps *= truths.valid[:, :, None] & outputs.inside[:, None]
            best, nearest = overlaps.max(1)
            best_for_a_truth = (overlaps >= overlaps.amax(2, keepdim=True).clamp(min=1e-6)).any(1)
            positive = (best >= _POSITIVE_IOU) | best_for_a_truth
            negative = (best < _NEGATIVE_IOU) & outputs.inside & ~positive
            anchors = outputs.anchors.expand_as(outputs.deltas)
            targets = box_deltas(self.coder, anchors, take(truths.xyxy, nearest), positive)
        entropy = F.binary_cross_entropy_with_logits(
            outputs.logits, positive.float(), reduction="none"
        )
        error = F.smooth_l1_loss(outputs.deltas, targets, reduction="none", beta=1 / 9).sum(-1)
        return {
            "loss_rpn_cls": (masked_mean(entropy, positive) + masked_mean(entropy, negative)) / 2,
            "loss_rpn_box": masked_mean(error, positive) / 2,
        }
