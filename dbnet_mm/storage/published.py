"""Published pretrained models, described as detectors of ours."""

from typing import Any

from dbnet_mm.models.pretrained import OWL, OWLVIT_B32, SHIPPED
from dbnet_mm.utils.files import read_json

# An index keeps its model's name, so a name must always mean the same towers and the same mix.
SHIPPED_CARDS = {name: SHIPPED / f"{name}.json" for name in ("owlvit-siglip2", "owlvit-siglip2-v2")}
DEFAULT_MODEL = "owlvit-siglip2-v2"
DEFAULT_CARD = SHIPPED_CARDS[DEFAULT_MODEL]

_THRESHOLDS = {OWLVIT_B32: 0.177}  # its best F1 on Flickr30k Entities
_CLIP_COLOURS = {
    "mean": [255 * value for value in (0.48145466, 0.4578275, 0.40821073)],
    "std": [255 * value for value in (0.26862954, 0.26130258, 0.27577711)],
}


def default_model() -> dict[str, Any]:
    """The default model's detector, for configs that build on it."""
    return read_json(DEFAULT_CARD)["model"]


def published_threshold(pretrained: str) -> float | None:
    return _THRESHOLDS.get(pretrained)


def published_model(pretrained: str) -> dict[str, Any]:
    """The config of a detector that gives this OWL-ViT's or OWLv2's own boxes and scores."""
    settings = OWL.read_settings(pretrained)[1]
    size = settings.get("vision_config", {}).get("image_size", 768)
    if settings["model_type"] == "owlv2":
        preprocessing = {"type": "PaddedSquarePreprocessor", "side": size}
    else:
        preprocessing = {"type": "ImagePreprocessor", "short_side": size, "square": True}
        preprocessing |= {"interpolation": "bicubic", "size_divisor": 1}
    return {
        "type": "DBNetDetector",
        "preprocessing": preprocessing | _CLIP_COLOURS,
        "region_pathway": {"type": "OwlViTRegionPathway", "pretrained": pretrained},
        "text_encoder": {"type": "OwlViTTextEncoder", "pretrained": pretrained},
        "head": {"type": "DynamicClassifierHead", "hidden_channels": [], "residual": True},
    }


def pretrained_names(config: Any) -> list[str]:
    """The published models that a detector's config names, each once."""
    if isinstance(config, list | tuple):
        return list(dict.fromkeys(name for item in config for name in pretrained_names(item)))
    if not isinstance(config, dict):
        return []
    return (
        [config["pretrained"]] if config.get("pretrained") else pretrained_names([*config.values()])
    )


def is_wholly_pretrained(config: dict[str, Any]) -> bool:
    """Whether a config is a composition of towers that needs no weights of its own."""
    match config:
        case {
            "region_pathway": {"type": "ComposedRegionPathway", "towers": [*towers]},
            "text_encoder": {"type": "ComposedTextEncoder"},
            "head": {"residual": True},
        }:
            return all(isinstance(tower, dict) and "pretrained" in tower for tower in towers)
    return False
