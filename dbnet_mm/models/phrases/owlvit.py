"""The text tower of OWL-ViT and OWLv2. ``regions/owlvit.py`` says how they fit DBNet's form."""

import re
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from dbnet_mm.models.pretrained import OWL, OWLVIT_B32, TextTower, unit_vectors
from dbnet_mm.models.transformer import Encoder, TokenEmbeddings, group
from dbnet_mm.text.wordings import TowerInput

_KNOWN_WORDS = 3000


@MODELS.register_module()
class OwlViTTextEncoder(TextTower):
    """The text tower of an OWL-ViT or OWLv2. ``pretrained`` is a Hugging Face name or a folder."""

    family = OWL

    def __init__(self, pretrained: str = OWLVIT_B32) -> None:
        super().__init__(pretrained)
        self.out_channels = self.settings.get("projection_dim", 512) + 1
        self.length = self.sizes("text_config").max_position_embeddings

    def add_layers(self) -> dict[str, str]:
        kind, sizes = self.settings["model_type"], self.sizes("text_config")
        self.tower = group(
            embeddings=TokenEmbeddings(sizes),
            encoder=Encoder(sizes, is_causal=True),
            final_layer_norm=sizes.norm(),
        )
        width = self.settings.get("projection_dim", 512)
        self.projection = nn.Linear(sizes.hidden_size, width, bias=False)
        return {"tower": f"{kind}.text_model", "projection": f"{kind}.text_projection"}

    @cached_property
    def _clip_tokenizer(self) -> Any:
        from transformers import CLIPTokenizer

        return CLIPTokenizer.from_pretrained(self.folder, local_files_only=True)

    def load_tokenizer(self) -> Any:
        return self._clip_tokenizer.backend_tokenizer

    def files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self._clip_tokenizer.save_pretrained(folder)
            saved = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        return saved | super().files()

    def known_phrases(self) -> Sequence[str]:
        """The most frequent whole words of the tokenizer's vocabulary."""
        tokens = map(self.tokenizer.id_to_token, range(self.tokenizer.get_vocab_size()))
        words = [token[:-4] for token in tokens if re.fullmatch(r"[a-z]{3,}</w>", token or "")]
        return [f"a {word}" for word in words[:_KNOWN_WORDS]]

    def tokenize(self, phrases: Sequence[str]) -> Tensor:
        return torch.from_numpy(TowerInput(self.tokenizer, ["{}"], self.length).encode(phrases))

    def unreadable(self, phrases: Sequence[str]) -> dict[str, str]:
        marked = {
            phrase: "it contains the model's end-of-text marker"
            for phrase, row in zip(phrases, self.tokenizer.encode_batch(list(phrases)), strict=True)
            if row.ids.count(row.ids[-1]) > 1
        }
        return marked | super().unreadable(phrases)

    def _states_at(self, tokens: Tensor, ends: Tensor) -> Tensor:
        """(T, C): the tower's output at each phrase's end marker, whose place is ``ends`` (T,)."""
        tower = self.tower
        if not tokens.is_cpu or torch.onnx.is_in_onnx_export():
            states = tower.encoder(tower.embeddings(tokens))
            return states.gather(1, ends[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
        # Attention is causal, so padding changes nothing. Phrases of one length go without any.
        parts = [
            tower.encoder(tower.embeddings(tokens[ends == end, : end + 1]), last_only=True)[:, 0]
            for end in ends.unique().tolist()
        ]
        return torch.cat(parts)[ends.argsort(stable=True).argsort()]

    def embed(self, tokens: Tensor) -> Tensor:
        self.open()
        states = self._states_at(tokens, tokens.argmax(1))  # the end marker is the largest token
        embedding = self.projection(self.tower.final_layer_norm(states)).float()
        return unit_vectors(F.normalize(embedding, dim=-1))

    def as_weights(self, embedding: Tensor) -> Tensor:
        return F.pad(embedding, (0, 1), value=1.0)
