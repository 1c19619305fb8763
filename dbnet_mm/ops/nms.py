"""Non-maximum suppression for a whole batch, with one wait for a GPU.

N counts an image's candidate boxes, and K the boxes that it keeps.
"""

import torch
from torch import Tensor
from torchvision.ops import nms

from dbnet_mm.ops.boxes import Boxes, pad_boxes, pairwise_iou, take

_ROUNDS_PER_CHECK = 8  # on a CPU, after which finished phrases are dropped
_FIRST_SWEEPS = 32  # 3,000 proposals on a photo were seen to need 5 to 18
_OVERLAPS_AT_A_TIME = 1 << 25


def suppression_matrix(boxes: Tensor, iou_threshold: float) -> Tensor:
    """(B, R, R): row i is minus infinity at the boxes that box i removes, itself included."""
    removes = pairwise_iou(boxes, boxes) > iou_threshold
    removes.diagonal(dim1=1, dim2=2).fill_(True)
    return torch.where(removes, -torch.inf, 0.0)


def _nms_on_cpu(scores: Tensor, suppression: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
    images, phrases, regions = scores.shape
    alive = scores.flatten(0, 1).clone()
    rows = torch.arange(images * phrases)
    first_row = rows.div(max(phrases, 1), rounding_mode="floor") * regions
    suppression = suppression.flatten(0, 1)
    kept_scores = scores.new_full((rounds, images * phrases), -torch.inf)
    kept_boxes = torch.zeros_like(kept_scores, dtype=torch.long)
    masks = torch.empty_like(alive)
    done = 0
    while done < rounds and len(rows):
        box = torch.from_numpy(alive.numpy().argmax(1))  # vectorized, which torch's is not
        best = alive.gather(1, box[:, None])[:, 0]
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


def _nms_on_gpu(
    scores: Tensor, suppression: Tensor, rounds: int, likely: int
) -> tuple[Tensor, Tensor, int]:
    """After ``likely`` rounds it asks, once, how many boxes are left. No more can be kept."""
    alive, images = scores.clone(), torch.arange(len(scores), device=scores.device)[:, None]
    kept = []

    def play(count: int) -> None:
        for _ in range(count):
            kept.append(alive.max(2))
            alive.add_(suppression[images, kept[-1].indices])

    play(min(likely, rounds))
    most = len(kept) * scores.shape[0] * scores.shape[1]
    if rounds > likely:
        left = (alive > -torch.inf).sum(2).clamp(max=rounds - likely)
        found = (torch.stack([best for best, _ in kept]) > -torch.inf).sum()
        most_left, most = torch.stack([left.max(), found + left.sum()]).tolist()
        play(most_left)
    kept_scores, kept_boxes = (torch.stack(column, 2) for column in zip(*kept, strict=True))
    return kept_scores, kept_boxes, most


@torch.no_grad()
def nms_per_phrase(
    scores: Tensor, suppression: Tensor, top_k: int | None = None, likely: int = 16
) -> tuple[Tensor, Tensor, int]:
    """Greedy NMS for many phrases that score the same boxes. A round is a maximum and a mask.

    Args:
        scores: (B, T, R) float32, with minus infinity for boxes to leave out.
        suppression: (B, R, R), from :func:`suppression_matrix`.
        top_k: keep at most this many boxes a phrase; None keeps every survivor.
        likely: a guess at the most that a phrase keeps. It changes only a GPU's speed.

    Returns:
        Scores and box indices, both (B, T, K), best first, and a number that the used places do
        not exceed. Unused places score minus infinity.
    """
    rounds = scores.shape[2] if top_k is None else min(top_k, scores.shape[2])
    if not scores.numel():
        return scores[..., :0], scores[..., :0].long(), 0
    if not scores.is_cpu:
        return _nms_on_gpu(scores, suppression, rounds, likely)
    kept_scores, kept_boxes = _nms_on_cpu(scores, suppression, rounds)
    return kept_scores, kept_boxes, kept_scores.numel()


def _sweep_until_settled(usable: Tensor, removes: Tensor, limit: int) -> tuple[Tensor, int]:
    """Which boxes are among each image's first ``limit`` survivors (B, N), and the most of those.

    A sweep keeps each box that no kept box removes (Cluster-NMS, Zheng et al., 2021). Each gets one
    more link right in every chain of overlapping boxes, so when a sweep changes nothing the result
    is that of greedy NMS. Only asking whether it has come to that waits for the GPU.
    """
    kept = start = usable[:, None].to(removes.dtype)
    sweeps = _FIRST_SWEEPS
    while True:
        for _ in range(sweeps):
            before, kept = kept, torch.baddbmm(start, kept, removes, alpha=-1).relu_()
        last_two = torch.cat([before, kept], 1) > 0
        last_two &= last_two.cumsum(2) <= limit
        changes = (last_two[:, 0] != last_two[:, 1]).sum()
        changed, most = torch.stack([changes, last_two.sum(2).max()]).tolist()
        if not changed:
            return last_two[:, 1], most
        sweeps *= 4


@torch.no_grad()
def nms_per_image(candidates: Boxes, iou_threshold: float, limit: int) -> Boxes:
    """The first ``limit`` survivors of each image's ``candidates``, which come best first."""
    boxes, usable = candidates
    ranks = torch.arange(boxes.shape[1], device=boxes.device)
    if boxes.is_cpu:
        kept = []
        for own, ok in zip(boxes, usable, strict=True):
            own = own[ok]
            kept.append(own[nms(own, -ranks.float()[ok], iou_threshold)[:limit]])
        return pad_boxes(kept)

    parts = boxes.split(max(_OVERLAPS_AT_A_TIME // len(ranks) ** 2, 1))
    removes = torch.cat([(pairwise_iou(part, part) > iou_threshold).triu_(1) for part in parts])
    with torch.autocast(boxes.device.type, enabled=False):
        is_kept, most = _sweep_until_settled(usable, removes.half(), limit)
    index = ranks.where(is_kept, ranks + len(ranks)).argsort(1)[:, : max(most, 1)]
    valid = take(is_kept, index)
    return Boxes(take(boxes, index).where(valid[..., None], 0), valid)
