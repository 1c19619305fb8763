"""The paper's character-level text network."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.interfaces import TextEncoder
from dbnet_mm.text.alphabet import ALPHABET, encode_characters, why_unreadable
from dbnet_mm.utils.errors import InputError

_KERNELS = (7, 7, 3, 3, 3, 3)
_POOLED = (0, 3, 5)
_SLOPE = 0.1
_PADDED_ALPHABET = 80  # tensor cores want a multiple of 8
_LEAST_REPETITIVE_LENGTH = 128  # a shorter input repeats a phrase too seldom to gain from it


def _distinct_windows(windows: Tensor) -> tuple[Tensor, Tensor]:
    """From ids (T, L, K): the distinct windows (N, K), and each place's index (T, L) among them."""
    flat, base = windows.flatten(0, 1), int(windows.max()) + 1
    index = flat[:, 0]
    for column in flat.T[1:]:  # one column at a time is much faster than unique(dim=0)
        index = (index * base + column).unique(return_inverse=True)[1]
    distinct = flat.new_empty(int(index.max()) + 1, flat.shape[1]).index_copy_(0, index, flat)
    return distinct, index.view(windows.shape[:2])


def _mix_channels(outputs: int, inputs: int) -> Tensor:
    """A Kaiming matrix whose rows sum to zero, so that it drops what all channels share."""
    matrix = nn.init.kaiming_normal_(torch.empty(outputs, inputs), _SLOPE)
    return matrix - matrix.mean(1, keepdim=True)


@MODELS.register_module()
class CharCNN(TextEncoder):
    """Six convolutions, three pools and a linear layer over a phrase repeated to ``length``.

    Args:
        length: characters read, a multiple of 8.
        channels: of the six convolutions.
        out_channels: of the linear layer.
        init_std: draw weights from this normal, as the authors do. None is Kaiming's rule.
        init_cfg: as in mmdet.
        shallow_start: instead, start as a bag of character n-grams, which learns words sooner.
    """

    def __init__(
        self,
        length: int = 256,
        channels: Sequence[int] = (256, 256, 256, 256, 512, 512),
        out_channels: int = 2048,
        init_std: float | None = None,
        init_cfg: dict | list[dict] | None = None,
        shallow_start: bool = False,
    ) -> None:
        super().__init__(init_cfg)
        if length % 8 or len(channels) != len(_KERNELS):
            raise InputError("CharCNN needs six channel counts and a length divisible by 8.")
        if shallow_start and init_std is not None:
            raise InputError("CharCNN takes init_std or shallow_start=True, not both.")
        self.length, self.out_channels = length, out_channels
        # Two-dimensional layers of height 1 can run channels-last.
        self.convs: Any = nn.ModuleList(
            nn.Conv2d(before, after, (1, kernel), padding=(0, kernel // 2))
            for before, after, kernel in zip(
                (len(ALPHABET), *channels), channels, _KERNELS, strict=False
            )
        )
        self.fc = nn.Linear(channels[-1] * length // 8, out_channels)
        if shallow_start:
            self._start_shallow()
        else:
            self._start_at_random(init_std)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _start_at_random(self, std: float | None) -> None:
        for layer in (*self.convs, self.fc):
            if std is None:
                nn.init.kaiming_normal_(layer.weight, _SLOPE)
            else:
                nn.init.normal_(layer.weight, std=std)
            nn.init.constant_(layer.bias, 0.01)

    @torch.no_grad()
    def _start_shallow(self) -> None:
        """The first layer detects n-grams, the next pass them on, and the last averages places.

        Through seven random layers, all phrases come out nearly alike, and a word comes out
        differently at each place in a phrase.
        """
        if self.fc.weight.is_meta:  # stored weights are about to be loaded
            return
        first, *later = self.convs
        nn.init.normal_(first.weight, std=_KERNELS[0] ** -0.5)  # outputs of unit variance
        nn.init.constant_(first.bias, -1)  # so each detector fires on a sixth of all n-grams
        for conv in later:
            after, before, _, kernel = conv.weight.shape
            centre = torch.eye(after) if after == before else _mix_channels(after, before)
            conv.weight.zero_()[:, :, 0, kernel // 2] = centre
            conv.bias.zero_()
        places = self.length // 8
        matrix = _mix_channels(self.out_channels, later[-1].out_channels)
        self.fc.weight.copy_(matrix.repeat_interleave(places, 1) / places)
        self.fc.bias.zero_()

    def tokenize(self, phrases: Sequence[str]) -> Tensor:
        return torch.from_numpy(encode_characters(phrases, self.length)).long()

    def unreadable(self, phrases: Sequence[str]) -> dict[str, str]:
        return {p: reason for p in phrases if (reason := why_unreadable(p, self.length))}

    def convolve(self, tokens: Tensor) -> Tensor:
        """From symbols (T, L) to (T, C, L / 8)."""
        symbols = torch.arange(_PADDED_ALPHABET, device=tokens.device)
        x = (tokens[:, None, :, None] == symbols).permute(0, 3, 1, 2).to(self.fc.weight.dtype)
        for index, conv in enumerate(self.convs):
            if index == 0:
                weight = F.pad(conv.weight, (0, 0, 0, 0, 0, _PADDED_ALPHABET - len(ALPHABET)))
                x = F.conv2d(x, weight, conv.bias, padding=conv.padding)
            else:
                x = conv(x)
            # The activation is monotonic, so pooling first gives the same for half the work.
            x = F.leaky_relu_(F.max_pool2d(x, (1, 2)) if index in _POOLED else x, _SLOPE)
        return x[:, :, 0]

    def convolve_distinct(self, tokens: Tensor) -> Tensor:
        """:meth:`convolve`, computing each distinct window once: a third of the time on a CPU.

        A phrase repeats and phrases share words, so most windows are copies. Each layer's output
        is kept as a ``table`` (N, C) of distinct vectors, and each place's ``index`` (T, L) in it.
        """
        table, index = torch.eye(len(ALPHABET)), tokens
        for layer, (conv, kernel) in enumerate(zip(self.convs, _KERNELS, strict=True)):
            index = F.pad(index, (kernel // 2, kernel // 2), value=len(table))
            table = F.pad(table, (0, 0, 0, 1))  # a row of zeros for the padding
            windows, index = _distinct_windows(index.unfold(1, kernel, 1))
            weight = conv.weight.permute(0, 2, 3, 1).flatten(1)
            table = F.linear(F.embedding(windows, table).flatten(1), weight, conv.bias)
            if layer in _POOLED:
                pairs, index = _distinct_windows(index.unfold(1, 2, 2))
                table = F.embedding(pairs, table).max(1).values
            table = F.leaky_relu(table, _SLOPE)
        return F.embedding(index, table).mT

    def forward(self, tokens: Tensor) -> Tensor:
        # A GPU would wait for every count of windows, and an export cannot hold one.
        is_slow_cpu = tokens.is_cpu and not torch.is_autocast_enabled("cpu")
        is_repetitive = self.length >= _LEAST_REPETITIVE_LENGTH
        if is_slow_cpu and is_repetitive and not torch.onnx.is_in_onnx_export():
            x = self.convolve_distinct(tokens)
        else:
            x = self.convolve(tokens)
        return F.leaky_relu(self.fc(x.flatten(1)), _SLOPE)
