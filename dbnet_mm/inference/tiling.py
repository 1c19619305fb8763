"""Step 1 on overlapping tiles, for panoramas and for small objects in large photos.

The tiles' regions are joined into one list before any phrase is seen, so detection, search and the
page all get them. A box that a tile's edge cuts is completed from the neighbouring tile, or else
dropped: the object is then found in a view that holds more of it.

Shapes: V views, R regions, N given boxes, D channels. A window is a box in the photo's pixels.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dbnet_mm.inference.panels import find_panels
from dbnet_mm.models.structures import Regions
from dbnet_mm.ops.tensors import to_device, to_host
from dbnet_mm.utils.limits import MAX_REGIONS_PER_IMAGE

_MAX_ASPECT = 2.25  # a phone's screen is seen whole, and anything longer in tiles
_STRIP_ASPECTS = 1.25, 4.0  # of a long photo's tiles, and of the coarser views above them
_STRIP_OVERLAP, _GRID_OVERLAP = 0.5, 0.25  # shares of a tile
_MAX_ALONG = 32  # tiles in a row; a still longer photo gets longer tiles
_CUT = 0.015  # a box this near a tile's edge, as a share of the tile, is cut by it
_CLEAR = 0.05  # a box this far from the edges is surely seen whole
_AGREEMENT = 0.7  # IoU, where two views overlap, of two boxes on one object
_LEAST_SEEN = 0.6  # share of an object that a view must show for its feature to count
_REGIONS_PER_VIEW, _JOINED_PER_VIEW = 250, 60

Window = tuple[int, int, int, int]
# From crops, and perhaps each one's boxes, to their regions.
Encoder = Callable[[list[np.ndarray], list[Tensor] | None], Regions]


def _spans(length: int, side: float, overlap: float) -> list[tuple[int, int]]:
    """Evenly spaced spans of about ``side`` that cover ``length``."""
    count = min(max(round((length / side - overlap) / (1 - overlap)), 1), _MAX_ALONG)
    side = length / (count - (count - 1) * overlap)
    starts = [n * side * (1 - overlap) for n in range(count)]
    return [(math.floor(start), min(math.ceil(start + side), length)) for start in starts]


def _grid(size: Sequence[int], tile: Sequence[float], overlap: float) -> list[Window]:
    columns, rows = (_spans(length, side, overlap) for length, side in zip(size, tile, strict=True))
    return [(x1, y1, x2, y2) for y1, y2 in rows for x1, x2 in columns]


def _is_long(width: float, height: float) -> bool:
    return max(width, height) > _MAX_ASPECT * min(width, height)


def plan_windows(width: int, height: int, tiles: int | None = None) -> list[Window]:
    """The views of a photo, finest first and the whole photo last.

    ``tiles`` is how many lie across the short side; 1 turns all tiling off.
    """
    size, short, is_long = (width, height), min(width, height), _is_long(width, height)
    strips = [[min(side, short * aspect) for side in size] for aspect in _STRIP_ASPECTS]
    windows = []
    if tiles and tiles > 1:
        shrink = tiles - (tiles - 1) * _GRID_OVERLAP
        tile = [side / shrink for side in (strips[0] if is_long else size)]
        windows += _grid(size, tile, _GRID_OVERLAP)
    if is_long and tiles != 1:
        windows += [window for tile in strips for window in _grid(size, tile, _STRIP_OVERLAP)]
    return list(dict.fromkeys([*windows, (0, 0, width, height)]))


def _clearance(boxes: Tensor, windows: Tensor, photo: Tensor) -> Tensor:
    """Each box's distance from its window's nearest inner edge, as a share of the window.

    It is negative where the box sticks out. The edges of the ``photo`` itself cut nothing.
    """
    sides = (windows[..., 2:] - windows[..., :2]).tile(2)
    gaps = (boxes - windows) / sides * boxes.new_tensor([1, 1, -1, -1])
    return gaps.masked_fill(windows == photo, torch.inf).amin(-1)


def _crop(pixels: np.ndarray, window: Window) -> np.ndarray:
    x1, y1, x2, y2 = window
    return np.ascontiguousarray(pixels[y1:y2, x1:x2])


def _take(features: Tensor, rows: Tensor) -> Tensor:
    return features[to_device(rows, features.device)]


def _inside(boxes: Tensor, windows: Tensor) -> Tensor:
    """The part of each box (..., 4) in its window. It has no area if there is none."""
    return boxes.clamp(windows[..., :2].tile(2), windows[..., 2:].tile(2))


def _area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)


def _hull(first: Tensor, second: Tensor) -> Tensor:
    corners = first[..., :2].minimum(second[..., :2]), first[..., 2:].maximum(second[..., 2:])
    return torch.cat(corners, -1)


def _complete(
    pieces: Tensor, window: Tensor, others: Tensor, their_windows: Tensor, photo: Tensor
) -> tuple[Tensor, Tensor]:
    """Whole boxes (N, 4) for the ``pieces`` that ``window`` cuts, and which of them have one.

    A piece is joined to the first of the ``others`` (M, 4) that agrees with it where their two
    views overlap, if the two views together hold the object and the piece is most of it.
    """
    shared = _inside(their_windows, window)
    ours, theirs = _inside(pieces[:, None], shared), _inside(others, shared)  # (N, M, 4), (M, 4)
    common = _area(_inside(ours, theirs))
    agrees = common > _AGREEMENT * (_area(ours) + _area(theirs) - common)
    joined = _hull(pieces[:, None], others)
    is_whole = _clearance(others, their_windows, photo) > _CUT
    joined = torch.where(is_whole[:, None], others, joined)
    agrees &= _clearance(joined, _hull(window, their_windows), photo) > _CUT
    agrees &= _area(pieces)[:, None] > _LEAST_SEEN * _area(joined)
    return joined[torch.arange(len(pieces)), agrees.byte().argmax(1)], agrees.any(1)


def _encode_views(
    encode: Encoder, pixels: np.ndarray, plan: list[Window], batch_size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes (R, 4), features (R, D) and ranks in their views (R,) of the regions to keep.

    Only the features stay on a GPU: the geometry has too many branches for one.
    """
    seen = []
    for start in range(0, len(plan), batch_size):
        regions = encode([_crop(pixels, w) for w in plan[start : start + batch_size]], None)
        per_view = zip(*to_host([regions.boxes, regions.valid]), regions.features, strict=True)
        for view, (boxes, valid, features) in enumerate(per_view, start):
            rows = valid.nonzero()[:_REGIONS_PER_VIEW, 0]
            seen.append((boxes[rows], _take(features, rows), rows, torch.full_like(rows, view)))
    boxes, features, ranks, views = map(torch.cat, zip(*seen, strict=True))
    order = ranks.argsort(stable=True)
    windows, ranks, views = boxes.new_tensor(plan), ranks[order], views[order]
    boxes, photo = boxes[order] + windows[views, :2].tile(2), windows[-1]

    keep, whole = _clearance(boxes, windows[views], photo) > _CUT, boxes.clone()
    is_clear = _clearance(boxes[:, None], windows, photo) > _CLEAR  # (R, V)
    for view, (x1, y1, x2, y2) in enumerate(plan):
        is_own, is_leading = views == view, ranks < _JOINED_PER_VIEW
        cut, others = is_own & is_leading & ~keep, ~is_own & is_leading
        if cut.any() and others.any():
            whole[cut], keep[cut] = _complete(
                boxes[cut], windows[view], boxes[others], windows[views[others]], photo
            )
        if _is_long(x2 - x1, y2 - y1):  # squeezed, so trusted only where no finer view reaches
            are_finer = _area(windows) < 0.9 * _area(windows[view])
            keep &= ~(is_own & is_clear[:, are_finer].any(1))
    return whole[keep], _take(features, order[keep]), ranks[keep]


def encode_tiles(
    encode: Encoder, pixels: np.ndarray, tiles: int | None, batch_size: int
) -> Regions:
    """One photo's regions: every view's best region, then its second best, ..."""
    height, width = pixels.shape[:2]
    panels = [(0, 0, width, height)]
    if _is_long(width, height):
        spans = find_panels(pixels, _MAX_ASPECT)
        panels = [(a, 0, b, height) if width > height else (0, a, width, b) for a, b in spans]
    parts = []
    for x1, y1, x2, y2 in panels:
        plan = plan_windows(x2 - x1, y2 - y1, tiles)
        boxes, *others = _encode_views(encode, pixels[y1:y2, x1:x2], plan, batch_size)
        parts.append((boxes + boxes.new_tensor([x1, y1, x1, y1]), *others))
    boxes, features, ranks = map(torch.cat, zip(*parts, strict=True))
    order = ranks.argsort(stable=True)[:MAX_REGIONS_PER_IMAGE]
    return Regions.of_one(to_device(boxes[order], features.device), _take(features, order))


def encode_boxes_in_tiles(
    encode: Encoder, pixels: np.ndarray, plan: list[Window], boxes: Tensor
) -> Regions:
    """The regions of given boxes (N, 4), each from the finest view that holds it whole."""
    windows = boxes.new_tensor(plan)
    views = (_clearance(boxes[:, None], windows, windows[-1]) > _CUT).byte().argmax(1)
    parts = []
    for view in views.unique().tolist():
        own = boxes[views == view] - windows[view, :2].repeat(2)
        parts.append(encode([_crop(pixels, plan[view])], [own]).features[0])
    features = _take(torch.cat(parts), views.argsort(stable=True).argsort())
    return Regions.of_one(to_device(boxes, features.device), features)
