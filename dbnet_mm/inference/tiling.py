"""Step 1 on overlapping tiles, for panoramas and for small objects in large photos.

The tiles' regions are joined into one list before any phrase is seen, so detection, search and the
page all get them. A box that a tile's edge cuts is dropped. The object is then found whole in the
neighbouring tile or, if it is larger than their overlap, in a coarser view.

Shapes: V views, R regions, N given boxes, D channels. A window is a box in the photo's pixels.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dbnet_mm.models.structures import Regions
from dbnet_mm.utils.limits import MAX_REGIONS_PER_IMAGE

_MAX_ASPECT = 2.25  # a phone's screen is seen whole, and anything longer in tiles
_STRIP_ASPECTS = 1.25, 2.5  # of a long photo's tiles, and of the coarser views above them
_STRIP_OVERLAP, _GRID_OVERLAP = 0.5, 0.25  # shares of a tile
_MAX_ALONG = 32  # tiles in a row; a still longer photo gets longer tiles
_CUT = 0.015  # a box this near a tile's edge, as a share of the tile, is cut by it
_CLEAR = 0.05  # a box this far from the edges is surely seen whole
_REGIONS_PER_VIEW = 200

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


def _clearance(boxes: Tensor, windows: Tensor) -> Tensor:
    """(N, V): each box's distance from a view's nearest inner edge, as a share of the view.

    It is negative where the box sticks out. The photo's own edges cut nothing.
    """
    sides = (windows[:, 2:] - windows[:, :2]).repeat(1, 2)
    gaps = (boxes[:, None] - windows) / sides * boxes.new_tensor([1, 1, -1, -1])
    return gaps.masked_fill(windows == windows[-1], torch.inf).amin(-1)


def _are_finer(windows: Tensor, view: int) -> Tensor:
    areas = (windows[:, 2:] - windows[:, :2]).prod(1)
    return areas < 0.9 * areas[view]


def _crop(pixels: np.ndarray, window: Window) -> np.ndarray:
    x1, y1, x2, y2 = window
    return np.ascontiguousarray(pixels[y1:y2, x1:x2])


def encode_tiles(
    encode: Encoder, pixels: np.ndarray, plan: list[Window], batch_size: int
) -> Regions:
    """One photo's regions: every view's best region, then its second best, ..."""
    kept = []
    for start in range(0, len(plan), batch_size):
        regions = encode([_crop(pixels, w) for w in plan[start : start + batch_size]], None)
        windows = regions.boxes.new_tensor(plan)
        for row, (x1, y1, x2, y2) in enumerate(plan[start : start + batch_size]):
            view = start + row
            boxes = regions.boxes[row] + windows[view, :2].repeat(2)
            clearance = _clearance(boxes, windows)
            keep = regions.valid[row] & (clearance[:, view] > _CUT)
            if _is_long(x2 - x1, y2 - y1):  # squeezed, so trusted only where no finer view reaches
                keep &= ~(clearance[:, _are_finer(windows, view)] > _CLEAR).any(1)
            rows = keep.nonzero()[:_REGIONS_PER_VIEW, 0]
            kept.append((boxes[rows], regions.features[row, rows], rows))
    boxes, features, ranks = map(torch.cat, zip(*kept, strict=True))
    order = ranks.argsort(stable=True)[:MAX_REGIONS_PER_IMAGE]
    return Regions.of_one(boxes[order], features[order])


def encode_boxes_in_tiles(
    encode: Encoder, pixels: np.ndarray, plan: list[Window], boxes: Tensor
) -> Regions:
    """The regions of given boxes (N, 4), each from the finest view that holds it whole."""
    windows = boxes.new_tensor(plan)
    views = (_clearance(boxes, windows) > _CUT).byte().argmax(1)
    parts = []
    for view in views.unique().tolist():
        own = boxes[views == view] - windows[view, :2].repeat(2)
        parts.append(encode([_crop(pixels, plan[view])], [own]).features[0])
    features = torch.cat(parts)[views.argsort(stable=True).argsort().to(parts[0].device)]
    return Regions.of_one(boxes.to(features.device), features)
