"""Bringing what earlier releases stored up to today's formats, as it is loaded.

Loading changes no file. ``tests/storage/released`` has samples from each release.
"""

import copy
import sqlite3
from typing import Any

from dbnet_mm.models.postprocessing import PAPER_NMS_IOU

CARD_VERSION = 2  # of model.json, and of the same card inside a checkpoint

_EXTRACTOR_OF_POOLING = {"max": "RoIPoolExtractor", "align": "RoIAlignExtractor"}
# Format 1 ignored any other key here, where a detector now refuses it as a typo.
_FORMAT_1_SETTINGS = {
    "train_cfg": ("assigner", "sampler"),
    "test_cfg": ("nms_iou", "score_thr", "max_per_phrase"),
}


def _name_the_extractor(pathway: dict) -> None:
    """Format 1 chose the pooling by a word, where there is now an RoI extractor."""
    pooling = str(pathway.pop("pooling", "max"))
    pathway["roi_extractor"] = {"type": _EXTRACTOR_OF_POOLING.get(pooling, pooling)}


def migrate_card(card: Any) -> Any:
    """The content of a ``model.json``, in today's format. A malformed one is left as it is."""
    if not isinstance(card, dict) or card.get("format_version", 1) != 1:
        return card
    card = copy.deepcopy(card) | {"format_version": CARD_VERSION}
    match card:
        case {"model": {"region_pathway": {"type": "ConvRegionPathway"} as pathway}}:
            _name_the_extractor(pathway)
    for name, meaningful in _FORMAT_1_SETTINGS.items():
        if isinstance(card.get("model"), dict) and isinstance(card["model"].get(name), dict):
            card["model"][name] = {k: v for k, v in card["model"][name].items() if k in meaningful}
    # Format 1 detected, and measured its threshold, with the NMS of its tests.
    match card:
        case {"model": {"test_cfg": {"nms_iou": nms_iou}}}:
            card["nms_iou"] = nms_iou
        case _:
            card["nms_iou"] = PAPER_NMS_IOU
    return card


def _move_rates_to_schedulers(hook: dict, schedulers: list[dict]) -> list[dict]:
    """``PhaseScheduleHook`` used to set the rates too. Its settings win over inherited ones."""
    moved: dict[str, list[dict]] = {}
    if "warmup" in hook:
        moved["WarmupLR"] = [{"steps": hook.pop("warmup")}]
    if "cosine" in hook:
        moved["CosineAnnealingLR"] = [{}] if hook.pop("cosine") else []
    start, scale = 0.0, 1.0
    if any("lr_scale" in phase for phase in hook.get("phases", ())):
        steps = moved["RelativeMultiStepLR"] = []
        for phase in hook["phases"]:
            if (new := phase.pop("lr_scale", 1.0)) != scale:
                steps.append({"milestones": [start], "gamma": new / scale})
            start, scale = phase.get("until", 1.0), new
    kept = [scheduler for scheduler in schedulers if scheduler["type"] not in moved]
    return kept + [
        {"type": name, **settings, "by_epoch": False}
        for name, each in moved.items()
        for settings in each
    ]


def migrate_config(config: Any) -> None:
    """Update in place a run's config from format 1, so that its checkpoints resume with it."""
    hooks = config.get("default_hooks") or {}
    if hook := hooks.get("schedule"):
        before = config.get("param_scheduler") or []
        before = [before] if isinstance(before, dict) else list(before)
        if (schedulers := _move_rates_to_schedulers(hook, before)) != before:
            config["param_scheduler"] = schedulers
    if "precision" in (hooks.get("model_folder") or {}):
        hooks["model_folder"]["target_precision"] = hooks["model_folder"].pop("precision")
    if "pooling" in (pathway := (config.get("model") or {}).get("region_pathway") or {}):
        _name_the_extractor(pathway)


def upgrade_catalogue(catalogue: sqlite3.Connection, version: int) -> None:
    """Bring an index's catalogue up to today's format, in place. Only ``index`` does this.

    Format 1 is searched as it is. It has no digests, and a photo without one is encoded again,
    since that format kept regions that were not the most like an object.
    """
    if version == 1:
        catalogue.execute("ALTER TABLE photos ADD COLUMN digest TEXT")
