"""OWL-ViT's text tower as a text encoder. See ``dbnet_mm.models.owlvit`` for the model."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from dbnet_mm.models.interfaces import TextEncoder
from dbnet_mm.models.owlvit import DEFAULT_MODEL, open_parts, unit_vectors

_KNOWN_WORDS = 3000


@MODELS.register_module()
class OwlViTTextEncoder(TextEncoder):
    """The text tower. ``pretrained`` is a Hugging Face name or a folder."""

    packed_parts = ("tower",)

    def __init__(self, pretrained: str = DEFAULT_MODEL) -> None:
        from transformers import CLIPTokenizer

        super().__init__()
        folder, model, modules = open_parts(
            pretrained, ("owlvit.text_model", "owlvit.text_projection")
        )
        self.tower, self.projection = modules
        self.out_channels = model.config.projection_dim + 1
        self.length = model.config.text_config.max_position_embeddings
        self.tokenizer = CLIPTokenizer.from_pretrained(folder, local_files_only=True)
        self._config = (folder / "config.json").read_bytes()

    def files(self) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            saved = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        return saved | {"config.json": self._config}

    def known_phrases(self) -> Sequence[str]:
        """The most frequent whole words of the tokenizer's vocabulary."""
        tokens = self.tokenizer.convert_ids_to_tokens(range(len(self.tokenizer)))
        words = [token[:-4] for token in tokens if re.fullmatch(r"[a-z]{3,}</w>", token)]
        return [f"a {word}" for word in words[:_KNOWN_WORDS]]

    def tokenize(self, phrases: Sequence[str]) -> Tensor:
        # Attention is causal, so padding changes nothing and need only reach the longest phrase.
        options = {"padding": True, "truncation": True, "max_length": self.length}
        return torch.tensor(self.tokenizer(list(phrases), **options)["input_ids"])

    def unreadable(self, phrases: Sequence[str]) -> dict[str, str]:
        if not phrases:
            return {}
        reasons = {}
        rows = self.tokenizer(list(phrases), verbose=False)["input_ids"]
        for phrase, ids in zip(phrases, rows, strict=True):
            if len(ids) > self.length:
                reasons[phrase] = (
                    f"it has {len(ids) - 2} tokens and the model reads {self.length - 2}"
                )
            elif ids.count(self.tokenizer.eos_token_id) > 1:
                reasons[phrase] = "it contains the model's end-of-text marker"
        return reasons

    def forward(self, tokens: Tensor) -> Tensor:
        embedding = self.projection(self.tower(input_ids=tokens).pooler_output).float()
        return F.pad(unit_vectors(F.normalize(embedding, dim=-1)), (0, 1), value=1.0)
