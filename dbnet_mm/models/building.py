"""Building components from configs."""

import inspect
from collections.abc import Callable
from typing import Any

from mmdet.registry import MODELS
from mmengine.registry import Registry, build_from_cfg
from torch.overrides import TorchFunctionMode

from dbnet_mm.utils.errors import InputError


def build(config: dict, registry: Registry = MODELS, **defaults: Any) -> Any:
    """``registry.build``, but a type that is registered already costs no import of all mmdet."""
    known = registry.module_dict.get(config["type"]) or registry.get(config["type"])
    if known is None:
        raise InputError(f"{config['type']!r} is not registered. Is its module in custom_imports?")
    try:
        inspect.signature(known).bind(**defaults | {k: v for k, v in config.items() if k != "type"})
    except TypeError as error:
        raise InputError(f"The settings of {known.__name__} are not valid: {error}.") from None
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
