"""Pretrained towers in 8 bits, in operators that ONNX has. The rounding is the CPU path's own."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models import DBNetDetector
from dbnet_mm.models.runtime.int8 import Int8Linear, round_weight
from dbnet_mm.models.runtime.precision import store_in_8_bits
from dbnet_mm.models.transformer import TokenEmbeddings


class _OnnxLinear(Int8Linear):
    integers: Tensor

    def keep(self, integers: Tensor) -> None:
        self.register_buffer("integers", integers.T.contiguous())

    def product(self, steps: Tensor, zero: Tensor) -> Tensor:
        inputs = (steps + zero).round().to(torch.uint8), self.integers
        shape = steps.shape[0], self.integers.shape[1]
        sums = torch.onnx.ops.symbolic("MatMulInteger", inputs, dtype=torch.int32, shape=shape)
        return sums.float() * self.scales


class _Int8Embedding(nn.Module):
    """SigLIP 2's table of tokens is over a third of the default model."""

    integers: Tensor
    scales: Tensor

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        rounded = round_weight(table)
        self.register_buffer("integers", rounded.integers)
        self.register_buffer("scales", rounded.scales[:, None])

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.integers).float() * F.embedding(tokens, self.scales)


def round_towers(detector: DBNetDetector) -> None:
    """Put the open towers in 8 bits. After that, the detector serves only to be exported."""
    store_in_8_bits(detector, _OnnxLinear)
    if detector.taught:  # it knows its classes by their exact text vectors
        return
    for part in [m for m in detector.modules() if isinstance(m, TokenEmbeddings)]:
        part.add_module("token_embedding", _Int8Embedding(part.token_embedding.weight))
