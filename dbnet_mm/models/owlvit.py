"""OWL-ViT's pretrained towers (Minderer et al., ECCV 2022) as a region pathway and a text encoder.

OWL-ViT scores (cos(image, text) + shift) x scale. That is DBNet's linear form, with
feature = scale x [unit image embedding, shift] and w = [unit text embedding, 1].
The weights are Google's, not the DBNet authors' or ours.
"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert, generalized_box_iou_loss

from dbnet_mm.models.building import SkipRandomInit
from dbnet_mm.models.interfaces import RegionPathway, TextEncoder
from dbnet_mm.models.objective.sampler import RegionTextSampler
from dbnet_mm.models.runtime.precision import full_precision
from dbnet_mm.models.structures import ImageBatch, Regions
from dbnet_mm.ops.boxes import Boxes, clip_boxes, nearest_boxes, take
from dbnet_mm.ops.reduce import masked_mean
from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import read_json
from dbnet_mm.utils.weights import WEIGHTS_FILE, check_fit, locate, read_tensors

DEFAULT_MODEL = "google/owlvit-base-patch32"
DEFAULT_THRESHOLD = 0.177  # its best F1 on Flickr30k Entities; see docs/accuracy.md
_KNOWN_WORDS = 3000
_FILES = ("config.json", WEIGHTS_FILE, "tokenizer_config.json", "vocab.json", "merges.txt")
_OPTIONAL_FILES = ("special_tokens_map.json", "tokenizer.json")


def _settings(pretrained: str) -> tuple[Path, dict]:
    folder = locate(pretrained, _FILES, _OPTIONAL_FILES)
    if not (folder / "config.json").is_file():
        raise InputError(f"{pretrained} is not a model: it has no model.json or config.json.")
    settings = read_json(folder / "config.json", dict)
    if settings.get("model_type") != "owlvit":
        raise InputError(f"{pretrained} is a {settings.get('model_type')} model, not OWL-ViT.")
    return folder, settings


def published_model(pretrained: str) -> dict[str, Any]:
    """The config of a detector that gives this OWL-ViT's own boxes and scores."""
    size = _settings(pretrained)[1].get("vision_config", {}).get("image_size", 768)
    return {
        "type": "DBNetDetector",
        "preprocessing": {
            "type": "ImagePreprocessor",
            "short_side": size,
            "square": True,
            "interpolation": "bicubic",
            "mean": [255 * value for value in (0.48145466, 0.4578275, 0.40821073)],
            "std": [255 * value for value in (0.26862954, 0.26130258, 0.27577711)],
            "size_divisor": 1,
        },
        "region_pathway": {"type": "OwlViTRegionPathway", "pretrained": pretrained},
        "text_encoder": {"type": "OwlViTTextEncoder", "pretrained": pretrained},
        "head": {"type": "DynamicClassifierHead", "hidden_channels": [], "residual": True},
    }


def _open(pretrained: str, parts: Sequence[str]) -> tuple[Path, Any, list[nn.Module]]:
    """The model's folder, the model, and its named parts with their weights if it has any."""
    from transformers import OwlViTConfig, OwlViTForObjectDetection

    folder, settings = _settings(pretrained)
    # Only sizes are taken: an attention setting could make transformers fetch and run a kernel.
    config = OwlViTConfig.from_dict(_without_implementations(settings))
    with SkipRandomInit():
        model = OwlViTForObjectDetection(config)
    modules = [model.get_submodule(part) for part in parts]
    # A model folder keeps all weights in its own file, one level up.
    if not (folder.parent / "model.json").is_file() or (folder / WEIGHTS_FILE).is_file():
        weights = read_tensors(folder / WEIGHTS_FILE)
        for part, module in zip(parts, modules, strict=True):
            own = {
                k: weights[f"{part}.{k}"] for k in module.state_dict() if f"{part}.{k}" in weights
            }
            check_fit(module, own, pretrained)
            module.load_state_dict({k: v.float() for k, v in own.items()}, assign=True)
    return folder, model, modules


def _without_implementations(settings: dict) -> dict:
    return {
        key: _without_implementations(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if "implementation" not in key
    }


def _unit(vectors: Tensor) -> Tensor:
    return vectors / (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True) + 1e-6)


@MODELS.register_module()
class OwlViTRegionPathway(RegionPathway):
    """The image tower. Each patch predicts one box; a given box takes the nearest one's feature.

    Args:
        pretrained: a Hugging Face name or a folder.
        box_loss_weight: of the GIoU loss that pulls the nearest box to each annotated one.
    """

    float32_parts = ("class_head", "box_head")
    packed_parts = ("tower",)
    box_bias: Tensor

    def __init__(self, pretrained: str = DEFAULT_MODEL, box_loss_weight: float = 1.0) -> None:
        super().__init__()
        parts = "owlvit.vision_model", "layer_norm", "class_head", "box_head"
        folder, model, modules = _open(pretrained, parts)
        self.tower: Any = modules[0]
        self.layer_norm = modules[1]
        self.class_head: Any = modules[2]
        self.box_head = modules[3]
        self.register_buffer("box_bias", model.box_bias, persistent=False)
        self.image_size = model.config.vision_config.image_size
        self.out_channels = model.config.text_config.hidden_size + 1
        self.box_loss_weight = box_loss_weight
        self._files = {"config.json": (folder / "config.json").read_bytes()}

    def files(self) -> dict[str, bytes]:
        return self._files

    def _predict(self, images: ImageBatch) -> Regions:
        if images.pixels.shape[2:] != (self.image_size, self.image_size):
            raise InputError(f"This OWL-ViT needs preprocessing.short_side={self.image_size}.")
        tokens = self.tower.post_layernorm(self.tower(images.pixels).last_hidden_state)
        with full_precision(tokens.device):
            tokens = self.layer_norm((tokens[:, 1:] * tokens[:, :1]).float())
            centred = (self.box_head(tokens) + self.box_bias).sigmoid()
            head = self.class_head
            scale = F.elu(head.logit_scale(tokens)) + 1
            features = torch.cat([_unit(head.dense0(tokens)), head.logit_shift(tokens)], -1) * scale
        boxes = box_convert(centred, "cxcywh", "xyxy") * self.image_size
        order = features[..., -1].argsort(dim=1, descending=True)
        return Regions(take(boxes, order), take(features, order), torch.ones_like(order).bool())

    def forward(self, images: ImageBatch, boxes: Boxes | None = None) -> Regions:
        regions = self._predict(images)
        if boxes is None:
            return regions
        nearest = nearest_boxes(*(clip_boxes(b, images.sizes) for b in (boxes.xyxy, regions.boxes)))
        return Regions(boxes.xyxy, take(regions.features, nearest), boxes.valid)

    def training_regions(
        self, images: ImageBatch, proposals: Boxes | None, truths: Boxes, sampler: RegionTextSampler
    ) -> tuple[Regions, dict[str, Tensor]]:
        if proposals is not None:
            raise InputError("OWL-ViT trains on its own boxes; leave --proposals out.")
        regions = self._predict(images)
        nearest = nearest_boxes(truths.xyxy, regions.boxes.detach())
        error = generalized_box_iou_loss(take(regions.boxes, nearest), truths.xyxy)
        losses = {"loss_box": self.box_loss_weight * masked_mean(error, truths.valid)}
        return sampler.sample_encoded_regions(regions, truths), losses


@MODELS.register_module()
class OwlViTTextEncoder(TextEncoder):
    """The text tower. ``pretrained`` is a Hugging Face name or a folder."""

    packed_parts = ("tower",)

    def __init__(self, pretrained: str = DEFAULT_MODEL) -> None:
        from transformers import CLIPTokenizer

        super().__init__()
        folder, model, modules = _open(pretrained, ("owlvit.text_model", "owlvit.text_projection"))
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
        return F.pad(_unit(F.normalize(embedding, dim=-1)), (0, 1), value=1.0)
