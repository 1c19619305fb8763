"""Checking a stored model's config, so that building it runs no code of the file's choosing.

mmengine would import any dotted name that it is given as a ``type``, and some of mmdet's models
execute a config file that their settings name. So a stored model may use only types that are
registered already and, of mmdet's, only the building blocks.
"""

import importlib
from typing import Any

from mmdet.registry import MODELS, TASK_UTILS

from dbnet_mm.models import DBNetDetector
from dbnet_mm.utils.errors import InputError

_BUILDING_BLOCKS = ("backbones", "necks", "layers", "roi_heads.roi_extractors", "task_modules")
_ROI_LAYERS = ("RoIAlign", "RoIPool")  # mmdet looks these up in mmcv.ops, not in a registry


def _registered(name: str) -> Any:
    """What ``name`` or ``scope.name`` stands for, if anything. Imports nothing."""
    scope, _, key = name.rpartition(".")
    for registry in (MODELS, TASK_UTILS):
        homes = [registry.root.children.get(scope)] if scope else [registry, registry.root]
        for home in homes:
            if home is not None and key in home.module_dict:
                return home.module_dict[key]
    return None


def _check_type(name: str, origin: str) -> None:
    if name in _ROI_LAYERS:
        return
    if _registered(name) is None:
        importlib.import_module("mmdet.models")  # slow, and our own types do not need it
    if (kind := _registered(name)) is None:
        raise InputError(
            f"{origin} uses {name!r}, which is not registered. If it is your own component, "
            "import its module first (--import MODULE)."
        )
    place = kind.__module__.removeprefix("mmdet.models.")
    if place != kind.__module__ and not place.startswith(_BUILDING_BLOCKS):
        raise InputError(f"{origin} uses mmdet's {name!r}, which cannot be part of a DBNet.")


def _checked(settings: Any, origin: str) -> Any:
    if isinstance(settings, list | tuple):
        return type(settings)(_checked(item, origin) for item in settings)
    if not isinstance(settings, dict):
        return settings
    if "type" in settings:
        _check_type(str(settings["type"]), origin)
    return {key: _checked(value, origin) for key, value in settings.items() if key != "init_cfg"}


def checked_config(config: dict[str, Any], origin: str) -> dict[str, Any]:
    """A copy that is safe to build. It has no ``init_cfg``, since the weights are stored."""
    if config.get("type") not in (DBNetDetector.__name__, f"mmdet.{DBNetDetector.__name__}"):
        raise InputError(f"{origin} does not describe a DBNetDetector.")
    return _checked(config, origin)
