"""Building components from configs."""

from collections.abc import Callable
from typing import Any

from mmdet.registry import MODELS
from mmengine.registry import Registry, build_from_cfg
from torch.overrides import TorchFunctionMode


def build(config: dict, registry: Registry = MODELS, **defaults: Any) -> Any:
    """``registry.build``, but a type that is registered already costs no import of all mmdet."""
    known = registry.module_dict.get(config["type"], config["type"])
    return build_from_cfg({**config, "type": known}, registry, defaults)


class SkipRandomInit(TorchFunctionMode):
    """Within it, layers leave their weights unset: for models that are loaded next."""

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "").endswith(("normal_", "uniform_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)
