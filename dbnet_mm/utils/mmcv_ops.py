"""Lets mmdet run on mmcv-lite, which lacks the compiled ``mmcv._ext``."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from torch import Tensor

_NAME = "mmcv._ext"


class _StandIn(ModuleType):
    """Has every op by name, so that ``mmcv.ops`` imports; only ``nms`` runs."""

    @staticmethod
    def nms(boxes: "Tensor", scores: "Tensor", iou_threshold: float, offset: int) -> "Tensor":
        from torchvision.ops import nms

        boxes = boxes.float() + boxes.new_tensor([0, 0, offset, offset])
        return nms(boxes, scores.float(), iou_threshold)

    @staticmethod
    def get_compiler_version() -> str:
        return "n/a"

    get_compiling_cuda_version = get_compiler_version

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args: object, **kwargs: object) -> NoReturn:
            raise NotImplementedError(
                f"The op {name!r} needs the compiled mmcv, but mmcv-lite is installed."
            )

        return missing


def install() -> None:
    """Supply the stand-in unless mmcv is compiled. Imports neither mmcv nor torch."""
    mmcv = importlib.util.find_spec("mmcv")
    if mmcv is None or _NAME in sys.modules:
        return
    if PathFinder.find_spec(_NAME, mmcv.submodule_search_locations) is None:
        sys.modules[_NAME] = _StandIn(_NAME)
        sys.modules[_NAME].__spec__ = ModuleSpec(_NAME, loader=None)
