"""Building components from configs."""

import inspect
from contextlib import AbstractContextManager
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.registry import Registry, build_from_cfg
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.thread_flag import ThreadFlag

_ON_META = ThreadFlag()


def build(config: dict, registry: Registry = MODELS, **defaults: Any) -> Any:
    """``registry.build`` with plain messages. ``config`` overrides ``defaults``."""
    if "type" not in config:
        raise InputError(f"The settings {dict(config)} need a type.")
    kind = config["type"]
    if isinstance(kind, str):
        # Asking the registry imports all of mmdet's models, which our own types can do without.
        kind = registry.module_dict.get(kind) or registry.get(kind)
    if kind is None:
        raise InputError(f"{config['type']!r} is not registered. Is its module in custom_imports?")
    arguments = defaults | {key: value for key, value in config.items() if key != "type"}
    try:
        inspect.signature(kind).bind(**arguments)
    except TypeError as error:
        raise InputError(f"The settings of {kind.__name__} are not valid: {error}.") from None
    return build_from_cfg(ConfigDict(arguments, type=kind), registry)


def _move_to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
    if parameter.is_meta or not _ON_META.is_on:
        return None
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


register_module_parameter_registration_hook(_move_to_meta)  # type: ignore[arg-type]


def parameters_on_meta() -> AbstractContextManager[None]:
    """Within it, this thread builds modules whose parameters have shapes but no values.

    That takes no memory and no random numbers, and a parameter that is never loaded cannot be
    used by mistake. Unlike ``torch.device("meta")``, it leaves real the buffers, anchors and other
    constants that a module computes for itself and that no weights file holds.
    """
    return _ON_META.on()
