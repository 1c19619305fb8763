"""The text tower of SigLIP 2 (Tschannen et al., 2025), which reads many languages."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.pretrained import SIGLIP, SIGLIP2_B16, TextTower
from dbnet_mm.models.transformer import Encoder, TokenEmbeddings, group
from dbnet_mm.text.wordings import TowerInput
from dbnet_mm.utils.errors import InputError

_CPU_BATCH = 16  # twice as many phrases overflow the cache, and each takes a quarter longer


@MODELS.register_module()
class SiglipTextEncoder(TextTower):
    """Unit vectors for ``SiglipRegionPathway``. ``pretrained`` is a Hugging Face name or a folder.

    The tower works in its padding, so a word costs as much as a sentence.
    """

    family = SIGLIP

    def __init__(self, pretrained: str = SIGLIP2_B16) -> None:
        super().__init__(pretrained)
        sizes = self.sizes("text_config")
        self.out_channels = sizes.projection_size or sizes.hidden_size
        self.length = sizes.max_position_embeddings

    @property
    def phrases_at_a_time(self) -> int:
        return 64

    def add_layers(self) -> dict[str, str]:
        sizes = self.sizes("text_config")
        self.tower = group(
            embeddings=TokenEmbeddings(sizes),
            encoder=Encoder(sizes, norms_first=True),
            final_layer_norm=sizes.norm(),
            head=nn.Linear(sizes.hidden_size, sizes.projection_size or sizes.hidden_size),
        )
        return {"tower": "text_model"}

    def load_tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        path = self.folder / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{path} is missing or damaged ({error}).") from None
        if tokenizer.token_to_id("<pad>") != 0:
            raise InputError(f"{self.pretrained} does not have SigLIP 2's tokenizer.")
        return tokenizer

    def files(self) -> dict[str, bytes]:
        return super().files() | {"tokenizer.json": (self.folder / "tokenizer.json").read_bytes()}

    def tokenize(self, phrases: Sequence[str]) -> Tensor:
        lowered = [phrase.lower() for phrase in phrases]  # as in its training
        return torch.from_numpy(TowerInput(self.tokenizer, ["{}"], self.length).encode(lowered))

    def embed(self, tokens: Tensor) -> Tensor:
        self.open()
        tower = self.tower
        is_split = tokens.is_cpu and not torch.onnx.is_in_onnx_export()
        parts = tokens.split(_CPU_BATCH) if is_split else [tokens]
        last = torch.cat([tower.encoder(tower.embeddings(p), last_only=True)[:, 0] for p in parts])
        return F.normalize(tower.head(tower.final_layer_norm(last)).float(), dim=-1)
