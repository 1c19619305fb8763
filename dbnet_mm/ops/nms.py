"""Non-maximum suppression for many phrases that score the same boxes."""

import torch
from torch import Tensor

from dbnet_mm.ops.boxes import pairwise_iou

_ROUNDS_PER_CHECK = 8  # looking for finished phrases waits for the GPU


def suppression_matrix(boxes: Tensor, iou_threshold: float) -> Tensor:
    """(B, R, R): row i is minus infinity at the boxes that box i removes, itself included."""
    removes = pairwise_iou(boxes, boxes) > iou_threshold
    removes.diagonal(dim1=1, dim2=2).fill_(True)
    return torch.where(removes, -torch.inf, 0.0)


def _row_maxima(scores: Tensor) -> tuple[Tensor, Tensor]:
    if not scores.is_cpu:
        best, index = scores.max(dim=1)
        return best, index
    index = torch.from_numpy(scores.numpy().argmax(1))  # vectorized, which torch's is not
    return scores.gather(1, index[:, None])[:, 0], index


@torch.no_grad()
def nms_per_phrase(
    scores: Tensor, suppression: Tensor, top_k: int | None = None
) -> tuple[Tensor, Tensor]:
    """Greedy NMS for every image and phrase at once. Each round is a maximum and a mask.

    Args:
        scores: (B, T, R) float32, with minus infinity for boxes to leave out.
        suppression: (B, R, R), from :func:`suppression_matrix`.
        top_k: keep at most this many boxes a phrase; None keeps every survivor.

    Returns:
        Scores and box indices, both (B, T, K), best first. Unused places score minus infinity.
    """
    images, phrases, regions = scores.shape
    rounds = regions if top_k is None else min(top_k, regions)
    alive = scores.flatten(0, 1).clone()
    rows = torch.arange(images * phrases, device=scores.device)
    first_row = rows.div(max(phrases, 1), rounding_mode="floor") * regions
    suppression = suppression.flatten(0, 1)
    kept_scores = scores.new_full((rounds, images * phrases), -torch.inf)
    kept_boxes = torch.zeros_like(kept_scores, dtype=torch.long)
    masks = torch.empty_like(alive)
    done = 0
    while done < rounds and len(rows):
        best, box = _row_maxima(alive)
        kept_scores[done, rows], kept_boxes[done, rows] = best, box
        done += 1
        if done == rounds:
            break
        alive += torch.index_select(suppression, 0, first_row + box, out=masks[: len(rows)])
        if done % _ROUNDS_PER_CHECK == 0 and rounds - done >= _ROUNDS_PER_CHECK:
            going = (best > -torch.inf).nonzero()[:, 0]
            if len(going) < len(rows):
                alive, rows, first_row = alive[going], rows[going], first_row[going]
    shape = images, phrases, done
    return kept_scores[:done].T.reshape(shape), kept_boxes[:done].T.reshape(shape)
