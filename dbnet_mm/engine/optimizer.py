"""Different optimizers for different parts of a model, behind one optimizer."""

from collections.abc import Sequence
from typing import Any

from mmdet.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from torch import nn
from torch.optim import Optimizer

from dbnet_mm.utils.errors import InputError

_FUSABLE = ("SGD", "Adam", "AdamW")


class CompositeOptimizer(Optimizer):
    """Shows its members' parameter groups as its own, and steps them all."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = members
        groups = [group for member in members for group in member.param_groups]
        super().__init__(groups, {"lr": groups[0]["lr"]})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for member, state in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(state)
        self.param_groups = [group for member in self.members for group in member.param_groups]


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class CompositeOptimizerConstructor:
    """Reads ``optimizer`` as named optimizer configs, each with a parameter-name ``prefix``.

    A parameter goes to the longest prefix that it starts with; the empty one takes the rest.
    """

    def __init__(self, optim_wrapper_cfg: dict, paramwise_cfg: dict | None = None) -> None:
        if paramwise_cfg:
            raise InputError("Give each part an optimizer with a prefix, not paramwise_cfg.")
        self.wrapper = {"type": "OptimWrapper", **optim_wrapper_cfg}
        self.optimizers = self.wrapper.pop("optimizer")
        for name, config in self.optimizers.items():
            if not isinstance(config, dict):
                parts = ", ".join(k for k, v in self.optimizers.items() if isinstance(v, dict))
                raise InputError(f"Set optim_wrapper.optimizer.PART.{name}; the parts are {parts}.")

    def __call__(self, model: Any) -> OptimWrapper:
        model = model.module if is_model_wrapper(model) else model
        configs = {c.get("prefix", ""): dict(c) for c in self.optimizers.values()}
        parameters: dict[str, list[nn.Parameter]] = {prefix: [] for prefix in configs}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                prefixes = [prefix for prefix in configs if name.startswith(prefix)]
                if not prefixes:
                    raise InputError(f"No optimizer's prefix matches the parameter {name}.")
                parameters[max(prefixes, key=len)].append(parameter)
        members = []
        for prefix, config in configs.items():
            config.pop("prefix", None)
            if config["type"] in _FUSABLE:
                config.setdefault("fused", True)
            if parameters[prefix]:
                members.append(
                    OPTIMIZERS.build(config, default_args={"params": parameters[prefix]})
                )
        optimizer = CompositeOptimizer(members)
        return OPTIM_WRAPPERS.build(self.wrapper, default_args={"optimizer": optimizer})
