"""Bringing what earlier releases stored up to today's formats, as it is loaded.

The files on disk stay as they are. ``tests/storage/released`` has samples from each release.
"""

import copy
from typing import Any

CARD_VERSION = 2  # of model.json, and of the same card inside a checkpoint

_EXTRACTOR_OF_POOLING = {"max": "RoIPoolExtractor", "align": "RoIAlignExtractor"}
# Format 1 ignored any other key here, where a detector now refuses it as a typo.
_FORMAT_1_SETTINGS = {
    "train_cfg": ("assigner", "sampler"),
    "test_cfg": ("nms_iou", "score_thr", "max_per_phrase"),
}


def migrate_card(card: Any) -> Any:
    """The content of a ``model.json``, in today's format. A malformed one is left as it is."""
    if not isinstance(card, dict) or card.get("format_version", 1) != 1:
        return card
    card = copy.deepcopy(card) | {"format_version": CARD_VERSION}
    match card:
        # Format 1 chose the pooling by a word, where there is now an RoI extractor.
        case {"model": {"region_pathway": {"type": "ConvRegionPathway"} as pathway}}:
            pooling = str(pathway.pop("pooling", "max"))
            pathway["roi_extractor"] = {"type": _EXTRACTOR_OF_POOLING.get(pooling, pooling)}
    for name, meaningful in _FORMAT_1_SETTINGS.items():
        if isinstance(card.get("model"), dict) and isinstance(card["model"].get(name), dict):
            card["model"][name] = {k: v for k, v in card["model"][name].items() if k in meaningful}
    return card
