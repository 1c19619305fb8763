"""Finding the joins in a long image that is a row of pictures, such as a collage or a feed.

A tile across a join would mix two scenes, so each panel is better seen on its own. A join is a
straight line from edge to edge, across which the colour jumps by more than it does beside it.
"""

from itertools import pairwise

import numpy as np
from PIL import Image

_SHORT_SIDE = 480  # larger images are reduced to this
_BANDS, _ROWS_PER_BAND = 16, 8
_JUMPING_BANDS = 12  # in the others, two skies may meet
_RATIO, _NOISE = 1.5, 3.0  # a jump is this many times its neighbours', plus this many levels
_NEIGHBOUR = 3  # pixels
_NARROWEST = 0.45  # panel, as a share of the short side
_LEAST_COVER = 0.6  # of the image by panels of a photo's shape; else the line is a wall or a pole


def _jumping_bands(pixels: np.ndarray) -> np.ndarray:
    """For each column of a wide image, in how many bands of rows the colour jumps there.

    The size of the jump is added as a fraction, which tells a join from the columns beside it.
    """
    length = round(pixels.shape[1] * min(_SHORT_SIDE / len(pixels), 1))
    small = Image.fromarray(pixels).resize((length, _BANDS * _ROWS_PER_BAND), Image.Resampling.BOX)
    values = np.pad(np.asarray(small, np.float32), [(0, 0), (_NEIGHBOUR + 1,) * 2, (0, 0)], "edge")
    changes = np.abs(values[:, 2:] - values[:, :-2]).sum(2)
    changes = changes.reshape(_BANDS, _ROWS_PER_BAND, -1).mean(1)
    own = changes[:, _NEIGHBOUR:-_NEIGHBOUR]
    beside = np.maximum(changes[:, : -2 * _NEIGHBOUR], changes[:, 2 * _NEIGHBOUR :])
    return (own > _RATIO * beside + _NOISE).sum(0) + own.mean(0) / (3 * 256)


def find_panels(pixels: np.ndarray, max_aspect: float) -> list[tuple[int, int]]:
    """Where each panel starts and ends along the long side. A plain photo is one panel."""
    if len(pixels) > pixels.shape[1]:
        pixels = pixels.swapaxes(0, 1)
    short, length = pixels.shape[:2]
    if short < _BANDS * _NEIGHBOUR:
        return [(0, length)]
    strengths, edges = _jumping_bands(pixels), [0, length]
    for column in np.argsort(-strengths)[: np.count_nonzero(strengths >= _JUMPING_BANDS)]:
        place = round((column + 0.5) * length / len(strengths))
        if all(abs(place - edge) >= _NARROWEST * short for edge in edges):
            edges.append(place)
    panels = list(pairwise(sorted(edges)))
    covered = sum(end - start for start, end in panels if end - start <= max_aspect * short)
    return panels if covered >= _LEAST_COVER * length else [(0, length)]
