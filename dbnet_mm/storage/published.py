"""Published pretrained models, described as detectors of ours."""

from typing import Any

from dbnet_mm.models.owlvit import read_settings

DEFAULT_THRESHOLD = 0.177  # OWL-ViT's best F1 on Flickr30k Entities; see docs/accuracy.md


def published_model(pretrained: str) -> dict[str, Any]:
    """The config of a detector that gives this OWL-ViT's own boxes and scores."""
    size = read_settings(pretrained)[1].get("vision_config", {}).get("image_size", 768)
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
