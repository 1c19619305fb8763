"""DBNet for MMDetection: find image regions from free-text phrases.

Importing this package is cheap. ``dbnet_mm.plugin`` registers the components with mmdet.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dbnet_mm.utils import mmcv_ops

if TYPE_CHECKING:
    from dbnet_mm.inference.inferencer import PhraseInferencer
    from dbnet_mm.search.index import PhraseIndex

__version__ = "0.3.0"
__all__ = ["PhraseIndex", "PhraseInferencer"]

_HOMES = {
    "PhraseIndex": "dbnet_mm.search.index",
    "PhraseInferencer": "dbnet_mm.inference.inferencer",
}

mmcv_ops.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
