"""Wide 3x3 convolutions with a quarter of the multiplications, for CPUs that work in float32.

This is Winograd's F(4x4, 3x3) (Lavin and Gray, CVPR 2016). A 6x6 tile of the input and the kernel
are both mapped to 36 values, in which the convolution is 36 matrix products over the channels. A
third map gives the 4x4 tile of the output. Results differ by about 2e-6 of the largest.

Shapes: B images, K input channels, N output channels, and Y x X tiles.
"""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_LEAST_CHANNELS, _LEAST_TILES = 128, 100  # below these, the maps cost more than they save
_VALUES_AT_A_TIME = 1 << 22  # so that the steps meet in the processor's cache


def _maps() -> tuple[Tensor, ...]:
    """Of the kernel (36, 9), the input (36, 36) and the output (16, 36), each for both axes.

    A convolution is a product of polynomials, so it follows from their values at five points and
    at infinity. Small points keep the rounding small.
    """
    points = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64)

    def values_at_points(terms: int) -> Tensor:
        return torch.cat([points[:, None] ** torch.arange(terms), torch.eye(terms)[-1:]])

    one_axis = values_at_points(3), values_at_points(6).inverse().T, values_at_points(4).T
    return tuple(torch.kron(m.contiguous(), m.contiguous()).float() for m in one_axis)


_OF_KERNEL, _OF_INPUT, _OF_OUTPUT = _maps()


def fits(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or layer.groups != 1:
        return False
    shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation
    return shape == ((3, 3), (1, 1), (1, 1), (1, 1)) and layer.in_channels >= _LEAST_CHANNELS


class WinogradForward:
    """Stands in for the ``forward`` of a layer that :func:`fits`, once its weights are final."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.layer = layer

    @cached_property
    def _kernel(self) -> Tensor:
        """(36, K, N)."""
        taps = self.layer.weight.permute(2, 3, 1, 0)
        return (_OF_KERNEL @ taps.reshape(9, -1)).view(36, *taps.shape[2:])

    def _convolve(self, tiles: Tensor) -> Tensor:
        """From (B, Y, X, K, 6, 6) to (B, Y, 4, X, 4, N)."""
        count = tiles.shape[:3].numel()
        pixels = tiles.permute(0, 1, 2, 4, 5, 3).reshape(count, 36, -1)
        # A small product for each tile is faster than one long, thin one.
        values = torch.bmm(_OF_INPUT.expand(count, -1, -1), pixels)
        products = torch.bmm(values.transpose(0, 1), self._kernel)
        out = torch.bmm(_OF_OUTPUT.expand(count, -1, -1), products.transpose(0, 1))
        return out.view(*tiles.shape[:3], 4, 4, -1).transpose(2, 3)

    def __call__(self, x: Tensor) -> Tensor:
        layer, (height, width) = self.layer, x.shape[-2:]
        rows, columns = -(-height // 4), -(-width // 4)
        is_plain = torch.compiler.is_compiling() or x.requires_grad or x.dim() != 4
        if is_plain or len(x) * rows * columns < _LEAST_TILES:
            return nn.Conv2d.forward(layer, x)
        margins = 0, 0, 1, 4 * columns + 1 - width, 1, 4 * rows + 1 - height
        tiles = F.pad(x.permute(0, 2, 3, 1), margins).unfold(1, 6, 4).unfold(2, 6, 4)
        out = x.new_empty(len(x), rows, 4, columns, 4, layer.out_channels)
        bias = 0 if layer.bias is None else layer.bias
        rows_at_a_time = max(_VALUES_AT_A_TIME // (36 * columns * layer.out_channels), 1)
        images_at_a_time = max(rows_at_a_time // rows, 1)
        for image in range(0, len(x), images_at_a_time):
            for row in range(0, rows, rows_at_a_time):
                part = slice(image, image + images_at_a_time), slice(row, row + rows_at_a_time)
                torch.add(self._convolve(tiles[part]), bias, out=out[part])
        out = out.view(len(x), 4 * rows, 4 * columns, -1)[:, :height, :width]
        return out.contiguous().permute(0, 3, 1, 2)


def run_in_training(layers: Iterable[nn.Module], x: Tensor) -> Tensor:
    """Apply ``layers`` in turn, the frozen ones by Winograd's method where that is faster."""
    is_float32_cpu = x.is_cpu and not torch.is_autocast_enabled("cpu")  # bfloat16 is too coarse
    for layer in layers:
        is_frozen = not any(weight.requires_grad for weight in layer.parameters())
        gains = is_float32_cpu and is_frozen and fits(layer)
        # A new one each time, since a later phase or a checkpoint may change the weights.
        x = WinogradForward(layer)(x) if gains else layer(x)  # type: ignore[arg-type]
    return x
