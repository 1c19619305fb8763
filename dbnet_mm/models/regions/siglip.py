"""The image tower of SigLIP 2 (Tschannen et al., 2025), as a describer of boxes.

SigLIP pools its patches by attention into one vector for the photo. Weighing that attention by how
much of each patch lies in a box gives a vector for the box, in the same space as the text.

Shapes: B images, R boxes, P patches, C channels, N attention heads.
"""

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.interfaces import RegionPathway
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.pretrained import SIGLIP, SIGLIP2_B16, PretrainedTower
from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.models.structures import ImageBatch, Regions
from dbnet_mm.models.transformer import MLP, Encoder, PatchEmbeddings, group
from dbnet_mm.ops.boxes import Boxes
from dbnet_mm.ops.resize import squash_corner
from dbnet_mm.utils.errors import InputError

_LEAST_SHARE = 1e-6  # so that an empty box has the photo's vector


def patch_shares(boxes: Tensor, grid: int) -> Tensor:
    """(B, R, P): the share of each patch inside each box, for boxes as shares of the photo."""
    starts = torch.arange(grid, device=boxes.device)
    low, high = (boxes[..., None] * grid).chunk(2, dim=2)  # each (B, R, 2, 1): x, then y
    across, down = (high.minimum(starts + 1) - low.maximum(starts)).clamp(min=0).unbind(2)
    return (down[..., :, None] * across[..., None, :]).flatten(2)


@MODELS.register_module()
class SiglipRegionPathway(PretrainedTower, RegionPathway):
    """Describes given boxes. It sees each photo once, squashed to the tower's own size.

    Args:
        pretrained: a Hugging Face name or a folder.
        region_weight, photo_weight: a feature is this mix of the box's and the photo's unit vector.
    """

    family = SIGLIP
    float32_parts = ("attention",)
    packed_parts = ("tower",)

    def __init__(
        self, pretrained: str = SIGLIP2_B16, region_weight: float = 1.0, photo_weight: float = 0.0
    ) -> None:
        super().__init__(pretrained)
        sizes = self.sizes("vision_config")
        self.out_channels, self.image_size = sizes.hidden_size, sizes.image_size
        self.grid = sizes.grid
        self.region_weight, self.photo_weight = region_weight, photo_weight

    @property
    def needs_boxes(self) -> bool:
        return True

    def add_layers(self) -> dict[str, str]:
        sizes = self.sizes("vision_config")
        head = group(layernorm=sizes.norm(), mlp=MLP(sizes))
        head.probe = nn.Parameter(torch.zeros(1, 1, sizes.hidden_size))
        self.tower = group(
            embeddings=PatchEmbeddings(sizes, with_class_token=False),
            encoder=Encoder(sizes, norms_first=True),
            post_layernorm=sizes.norm(),
            head=head,
        )
        # The head's attention is kept apart, since :meth:`pool` reads its weights directly.
        self.attention = nn.MultiheadAttention(sizes.hidden_size, sizes.num_attention_heads)
        return {"tower": "vision_model", "attention": "vision_model.head.attention"}

    def encode_patches(self, images: ImageBatch) -> Tensor:
        """The tower's work: (B, P, C)."""
        self.open()
        with full_precision(images.pixels.device):
            small = squash_corner(images.pixels, images.sizes, self.image_size)
            pixels = images.to_rgb(small) / 127.5 - 1
        return self.tower.post_layernorm(self.tower.encoder(self.tower.embeddings(pixels)))

    def pool(self, patches: Tensor, shares: Tensor) -> Tensor:
        """Unit vectors (B, R, C). With all ``shares`` (B, R, P) at 1, SigLIP's own embedding."""
        self.open()
        head, attention = self.tower.head, self.attention
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        with full_precision(patches.device):
            inputs = head.probe, patches.float(), patches.float()
            query, keys, values = (  # each (B or 1, N, 1 or P, C / N)
                F.linear(*part).unflatten(2, (attention.num_heads, -1)).transpose(1, 2)
                for part in zip(inputs, weights, biases, strict=True)
            )
            logits = query @ keys.mT / attention.head_dim**0.5
            focus = (logits + (shares[:, None] + _LEAST_SHARE).log()).softmax(3)
            pooled = attention.out_proj((focus @ values).transpose(1, 2).flatten(2))
        return F.normalize(pooled + head.mlp(head.layernorm(pooled)), dim=2)

    def describe(self, patches: Tensor, boxes: Tensor) -> Tensor:
        """Features (B, R, C) of boxes (B, R, 4) that are given as shares of the photo."""
        shares = F.pad(patch_shares(boxes, self.grid), (0, 0, 1, 0), value=1.0)
        vectors = self.pool(patches, shares)
        return self.photo_weight * vectors[:, :1] + self.region_weight * vectors[:, 1:]

    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        if boxes is None:
            raise InputError(
                "SigLIP proposes no boxes. Give it some, or put it after a tower that does."
            )
        features = self.describe(self.encode_patches(images), images.to_shares(boxes.xyxy))
        return Regions(boxes.xyxy, features, boxes.valid)

    def training_regions(
        self, images: ImageBatch, proposals: Boxes | None, truths: Boxes, sampler: RegionTextSampler
    ) -> tuple[Regions, dict[str, Tensor]]:
        return sampler.sample_encoded_regions(self(images, proposals), truths), {}
