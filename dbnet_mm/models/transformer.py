"""The transformer of the pretrained towers: OWL-ViT's and SigLIP's, for images and for text.

Parameters have the names and the order that ``transformers`` gives them, so published weights load
as they are, and a stored optimizer state finds its parameters. Importing that library's models
would take longer than finding a phrase in a photo.

Shapes: B sequences, L places, C channels, N attention heads.
"""

from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.interfaces import Component


def _quick_gelu(x: Tensor) -> Tensor:
    return F.silu(x.mul_(1.702), inplace=True).div_(1.702)


def _tanh_gelu(x: Tensor) -> Tensor:
    if not x.is_cpu or x.requires_grad or x.dtype != torch.float32 or torch.compiler.is_compiling():
        return F.gelu(x, approximate="tanh")
    # The same function, as (1 + tanh(y)) / 2 = sigmoid(2y). A CPU takes half as long over it.
    return x.square().mul_(0.0713548162726).add_(1.59576912161).mul_(x).sigmoid_().mul_(x)


# They may write over their input.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "quick_gelu": _quick_gelu,
}


class Sizes(msgspec.Struct):
    """One tower's part of a published ``config.json``. The defaults are those of SigLIP."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6
    image_size: int = 224
    patch_size: int = 16
    vocab_size: int = 32000
    max_position_embeddings: int = 64
    projection_size: int | None = None

    def __post_init__(self) -> None:
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act must be one of {', '.join(ACTIVATIONS)}")

    @property
    def grid(self) -> int:
        """Patches along a side."""
        return self.image_size // self.patch_size

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.hidden_size, self.layer_norm_eps)


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """A frozen layer that holds ``weight`` (out, in) and ``bias``."""
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


class Attention(Component):
    def __init__(self, sizes: Sizes, is_causal: bool) -> None:
        super().__init__()
        self.heads, self.is_causal = sizes.num_attention_heads, is_causal
        self.k_proj, self.v_proj, self.q_proj, self.out_proj = (
            nn.Linear(sizes.hidden_size, sizes.hidden_size) for _ in range(4)
        )
        self.joined: nn.Linear | None = None

    def prepare_for_inference(self) -> None:
        """One product for queries, keys and values is faster than three."""
        if self.joined is None:
            parts = self.q_proj, self.k_proj, self.v_proj
            weight, bias = (torch.cat([getattr(p, n) for p in parts]) for n in ("weight", "bias"))
            self.joined = _linear(weight, bias)
            del self.q_proj, self.k_proj, self.v_proj

    def forward(self, x: Tensor, last_only: bool) -> Tensor:
        if self.joined is None:
            parts: Any = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        else:
            parts = self.joined(x).chunk(3, 2)
        queries, keys, values = (  # each (B, N, L, C / N)
            part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts
        )
        if last_only:
            queries = queries[:, :, -1:]
        is_causal = self.is_causal and not last_only  # the last place sees all of them
        mixed = F.scaled_dot_product_attention(queries, keys, values, is_causal=is_causal)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[sizes.hidden_act]
        self.fc1 = nn.Linear(sizes.hidden_size, sizes.intermediate_size)
        self.fc2 = nn.Linear(sizes.intermediate_size, sizes.hidden_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class Block(nn.Module):
    """Attention, then an MLP. ``norms_first`` sets only the order of the parameters."""

    def __init__(self, sizes: Sizes, is_causal: bool, norms_first: bool) -> None:
        super().__init__()
        if norms_first:
            self.layer_norm1, self.self_attn = sizes.norm(), Attention(sizes, is_causal)
            self.layer_norm2, self.mlp = sizes.norm(), MLP(sizes)
        else:
            self.self_attn, self.layer_norm1 = Attention(sizes, is_causal), sizes.norm()
            self.mlp, self.layer_norm2 = MLP(sizes), sizes.norm()

    def forward(self, x: Tensor, last_only: bool = False) -> Tensor:
        """From (B, L, C) to the same, or with ``last_only`` to the last place's (B, 1, C)."""
        x = (x[:, -1:] if last_only else x) + self.self_attn(self.layer_norm1(x), last_only)
        return x + self.mlp(self.layer_norm2(x))


class Encoder(nn.Module):
    def __init__(self, sizes: Sizes, is_causal: bool = False, norms_first: bool = False) -> None:
        super().__init__()
        blocks = (Block(sizes, is_causal, norms_first) for _ in range(sizes.num_hidden_layers))
        self.layers = nn.ModuleList(blocks)

    def forward(self, x: Tensor, last_only: bool = False) -> Tensor:
        for block in self.layers[:-1]:
            x = block(x)
        return self.layers[-1](x, last_only)


class PatchEmbeddings(Component):
    """From pixels (B, 3, H, W) to (B, L, C). OWL-ViT has a class token first, and no bias."""

    def __init__(self, sizes: Sizes, with_class_token: bool) -> None:
        super().__init__()
        width, side = sizes.hidden_size, sizes.patch_size
        self.class_embedding = nn.Parameter(torch.zeros(width)) if with_class_token else None
        self.side = side
        self.patch_embedding: Any = nn.Conv2d(3, width, side, side, bias=not with_class_token)
        self.position_embedding = nn.Embedding(sizes.grid**2 + with_class_token, width)

    def prepare_for_inference(self) -> None:
        """Patches do not overlap, so their convolution is a linear layer, which is faster."""
        if isinstance(conv := self.patch_embedding, nn.Conv2d):
            self.patch_embedding = _linear(conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        if isinstance(self.patch_embedding, nn.Conv2d):
            return self.patch_embedding(pixels).flatten(2).mT
        patches = pixels.unfold(2, self.side, self.side).unfold(3, self.side, self.side)
        return self.patch_embedding(patches.permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2))

    def forward(self, pixels: Tensor) -> Tensor:
        x = self._embed_patches(pixels)
        if self.class_embedding is not None:
            x = torch.cat([self.class_embedding.expand(x.shape[0], 1, -1), x], 1)
        return (x + self.position_embedding.weight).contiguous()


class TokenEmbeddings(nn.Module):
    """From tokens (B, L) to (B, L, C)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(sizes.vocab_size, sizes.hidden_size)
        self.position_embedding = nn.Embedding(sizes.max_position_embeddings, sizes.hidden_size)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.token_embedding(tokens) + self.position_embedding(places)


def group(**parts: nn.Module) -> Any:
    """A module that only holds ``parts``, under the names that published weights give them."""
    return nn.ModuleDict(parts)
