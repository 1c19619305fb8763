"""A 3 x 3 convolution with a quarter of the multiplications (Lavin and Gray, CVPR 2016).

The image is cut into overlapping tiles of 6 x 6, each of which gives 4 x 4 outputs. In Winograd's
basis, convolving a tile is one product for each of its 36 places.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_TILE, _STEP = 6, 4
# Below these, changing the basis takes as long as it saves.
_LEAST_CHANNELS, _LEAST_PIXELS = 256, 2048

# The changes of basis along one axis: of a tile, of a kernel, and back to the outputs.
_OF_TILE = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_OF_KERNEL = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_TO_OUTPUTS = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def _change_basis(matrix: tuple[tuple[float, ...], ...], squares: Tensor) -> Tensor:
    """Apply an (M, N) matrix along both of the first axes: (N, N, ...) gives (M, M, ...)."""
    along_one = squares.new_tensor(matrix)
    changed = torch.kron(along_one, along_one) @ squares.reshape(len(squares) ** 2, -1)
    return changed.view(len(matrix), len(matrix), *squares.shape[2:])


def gains_from_winograd(conv: nn.Conv2d, x: Tensor) -> bool:
    """Whether this is a wide, frozen layer on a CPU in float32; bfloat16 would be too coarse."""
    is_frozen = not (x.requires_grad or conv.weight.requires_grad)
    is_float32_cpu = x.is_cpu and not torch.is_autocast_enabled("cpu")
    is_large = conv.out_channels >= _LEAST_CHANNELS and x[:, 0].numel() >= _LEAST_PIXELS
    return is_frozen and is_float32_cpu and is_large


def winograd_convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """``conv(x)`` for a 3 x 3 layer with a bias and a padding of 1. ``x`` is (B, C, H, W)."""
    batch, _, height, width = x.shape
    margins = (0, 0, 1, 1 + -width % _STEP, 1, 1 + -height % _STEP)
    padded = F.pad(x.permute(0, 2, 3, 1), margins)
    tiles = padded.unfold(1, _TILE, _STEP).unfold(2, _TILE, _STEP)  # (B, rows, columns, C, 6, 6)
    rows, columns = tiles.shape[1:3]

    tiles = _change_basis(_OF_TILE, tiles.permute(4, 5, 0, 1, 2, 3)).flatten(2, 4)
    kernels = _change_basis(_OF_KERNEL, conv.weight.permute(2, 3, 0, 1))  # (6, 6, out, C)
    outputs = _change_basis(_TO_OUTPUTS, tiles @ kernels.mT)  # (4, 4, B * rows * columns, out)

    outputs = outputs.unflatten(2, (batch, rows, columns)).permute(2, 3, 0, 4, 1, 5)
    image = outputs.reshape(batch, rows * _STEP, columns * _STEP, -1)[:, :height, :width]
    return (image + conv.bias).permute(0, 3, 1, 2)  # type: ignore[operator]
