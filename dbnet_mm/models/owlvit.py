"""OWL-ViT's pretrained towers (Minderer et al., ECCV 2022): finding and opening them.

OWL-ViT scores (cos(image, text) + shift) x scale. That is DBNet's linear form, with
feature = scale x [unit image embedding, shift] and w = [unit text embedding, 1].
The weights are Google's, not the DBNet authors' or ours.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dbnet_mm.models.building import parameters_on_meta
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json
from dbnet_mm.utils.weights import WEIGHTS_FILE, load_weights, locate, pretrained_weights

DEFAULT_MODEL = "google/owlvit-base-patch32"
_FILES = ("config.json", WEIGHTS_FILE, "tokenizer_config.json", "vocab.json", "merges.txt")
_OPTIONAL_FILES = ("special_tokens_map.json", "tokenizer.json")


def read_settings(pretrained: str) -> tuple[Path, dict]:
    """The model's local folder, and the content of its ``config.json``."""
    folder = locate(pretrained, _FILES, _OPTIONAL_FILES)
    if not (folder / "config.json").is_file():
        raise InputError(f"{pretrained} is not a model: it has no model.json or config.json.")
    settings = read_json(folder / "config.json", dict)
    if settings.get("model_type") != "owlvit":
        raise InputError(f"{pretrained} is a {settings.get('model_type')} model, not OWL-ViT.")
    return folder, settings


def open_parts(pretrained: str, parts: Sequence[str]) -> tuple[Path, Any, list[nn.Module]]:
    """The model's folder, the model, and its named parts with their weights if it has any."""
    from transformers import OwlViTConfig, OwlViTForObjectDetection

    folder, settings = read_settings(pretrained)
    # Only sizes are taken: an attention setting could make transformers fetch and run a kernel.
    config = OwlViTConfig.from_dict(_without_implementations(settings))
    # A model folder keeps all weights in its own file, one level up, and loads them afterwards.
    has_weights = not (folder.parent / "model.json").is_file() or (folder / WEIGHTS_FILE).is_file()
    with parameters_on_meta() if has_weights else nullcontext():
        model = OwlViTForObjectDetection(config)
    modules = [model.get_submodule(part) for part in parts]
    if has_weights:
        weights = pretrained_weights(str(folder))
        for part, module in zip(parts, modules, strict=True):
            own = {
                k: weights[f"{part}.{k}"] for k in module.state_dict() if f"{part}.{k}" in weights
            }
            load_weights(module, own, pretrained)
    return folder, model, modules


def _without_implementations(settings: dict) -> dict:
    return {
        key: _without_implementations(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if "implementation" not in key
    }


def unit_vectors(vectors: Tensor) -> Tensor:
    """Scale to length 1, with OWL-ViT's own guard against dividing by zero."""
    return vectors / (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) + 1e-6)
