"""Catching mistyped keys in ``--cfg-options``, which mmengine would add to the config unread."""

import difflib
import inspect
from collections.abc import Iterable
from typing import Any

from mmdet import registry
from mmengine.config import Config
from mmengine.runner import Runner
from mmengine.utils.dl_utils import set_multi_processing
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.data import DataLoader

from dbnet_mm import plugin  # noqa: F401
from dbnet_mm.models.detector import TEST_DEFAULTS, TRAIN_DEFAULTS
from dbnet_mm.utils.errors import InputError

# Where a setting's ``type`` is registered, by the end of the top-level key that it is under.
_REGISTRIES = {
    "model": (registry.MODELS, registry.TASK_UTILS),
    "dataloader": (registry.DATASETS, registry.DATA_SAMPLERS, registry.TRANSFORMS),
    "evaluator": (registry.METRICS,),
    "hooks": (registry.HOOKS,),
    "cfg": (registry.LOOPS, registry.MODEL_WRAPPERS),
    "optim_wrapper": (registry.OPTIM_WRAPPERS, registry.OPTIMIZERS),
    "param_scheduler": (registry.PARAM_SCHEDULERS,),
    "visualizer": (registry.VISUALIZERS, registry.VISBACKENDS),
    "log_processor": (registry.LOG_PROCESSORS,),
}
# Top-level keys that the Runner reads from the config, besides its own arguments.
_RUNNER_KEYS = (
    *("custom_imports", "runner_type", "find_unused_parameters", "model_wrapper_cfg", "sync_bn"),
    *("compile", "activation_checkpointing", "efficient_conv_bn_eval"),
)


def _arguments(*functions: Any) -> set[str]:
    parameters = (p for f in functions for p in inspect.signature(f).parameters.values())
    return {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)} - {
        "self"
    }


def _class_arguments(cls: type) -> set[str] | None:
    """Follows ``**kwargs`` up through the base classes. None if it leads to none of them."""
    names: set[str] = set()
    for base in cls.__mro__[:-1]:
        if constructor := vars(base).get("__init__"):
            names |= _arguments(constructor)
            if not inspect.getfullargspec(constructor).varkw:
                return names
    return None if names else names


def _fixed_keys(path: list[str]) -> set[str] | None:
    """The keys of the settings that have no ``type``."""
    match path:
        case []:
            return _arguments(Runner.__init__) | set(_RUNNER_KEYS)
        case ["train_dataloader" | "val_dataloader" | "test_dataloader"]:
            return _arguments(DataLoader) | {"num_batch_per_epoch", "disable_subprocess_warning"}
        case ["optim_wrapper", "clip_grad"]:
            return _arguments(clip_grad_norm_, clip_grad_value_) | {"type"}
        case ["randomness"]:
            return _arguments(Runner.set_randomness)
        case ["auto_scale_lr"]:
            return {"enable", "base_batch_size"}
        case ["custom_imports"]:
            return {"imports", "allow_failed_imports"}
        case ["env_cfg"]:
            return {"cudnn_benchmark", "mp_cfg", "dist_cfg", "resource_limit"}
        case ["env_cfg", "mp_cfg"]:
            return _arguments(set_multi_processing)
        case ["model", "train_cfg"]:
            return set(TRAIN_DEFAULTS)
        case ["model", "test_cfg"]:
            return set(TEST_DEFAULTS)
    return None


def _accepted_keys(path: list[str], settings: dict) -> set[str] | None:
    """What the settings at ``path`` may hold, or None where that cannot be told."""
    if (fixed := _fixed_keys(path)) is not None:
        return fixed
    if path in (["default_hooks"], ["optim_wrapper", "optimizer"]) and "type" not in settings:
        # Entries of any name, each with a type. Giving None removes one of mmengine's hooks.
        named = {
            name for name, entry in settings.items() if isinstance(entry, dict) and "type" in entry
        }
        return named | {"runtime_info", "timer", "sampler_seed", "param_scheduler"}
    # These hold a layer's or an initializer's type, and keys for whatever builds it.
    if "type" not in settings or (len(path) > 1 and path[-1].endswith(("_cfg", "_layer"))):
        return None
    cls = settings["type"]
    if isinstance(cls, str):
        registries = next((r for end, r in _REGISTRIES.items() if path[0].endswith(end)), ())
        known = (r.module_dict[cls] for r in registries if cls in r.module_dict)
        cls = next(known, None) or next(filter(None, (r.get(cls) for r in registries)), None)
    if not isinstance(cls, type) or (names := _class_arguments(cls)) is None:
        return None
    if path[0].endswith("hooks"):
        names.add("priority")
    elif path[0] == "optim_wrapper":
        names |= {"constructor", "paramwise_cfg"} if len(path) == 1 else {"prefix"}
    elif path[0] == "param_scheduler":
        names.add("convert_to_iter_based")
    return names | {"type", "_scope_"}


def _check_key(key: str, before: Any, after: Any) -> None:
    names = key.split(".")
    for depth, name in enumerate(names):
        if isinstance(after, list | tuple):
            index = int(name)
            before = (
                before[index] if isinstance(before, list | tuple) and index < len(before) else {}
            )
            after = after[index]
            continue
        known = before if isinstance(before, dict) else {}
        accepted = None if name in known else _accepted_keys(names[:depth], after)
        if accepted is not None and name not in accepted and name != "_delete_":
            place = ".".join(names[:depth]) or "the config"
            close = difflib.get_close_matches(name, sorted({*accepted, *known}), 1)
            advice = f"Did you mean {close[0]}?" if close else f"It has {', '.join(known)}."
            hint = f" {advice}" if close or known else ""
            raise InputError(f"--cfg-options {key}: {place} has no setting {name}.{hint}")
        before, after = known.get(name), after.get(name)


def check_keys(keys: Iterable[str], before: Config, after: Config) -> None:
    """Refuse a dotted key that is new to the config, and that nothing would read."""
    for key in keys:
        _check_key(key, before.to_dict(), after.to_dict())
