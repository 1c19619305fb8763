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


def _belongs_to(state: dict[str, Any], member: Optimizer) -> bool:
    """By the part's name where that was stored, the kind of optimizer and the moments' shapes."""
    stored, own = state["param_groups"][0], member.param_groups[0]
    return (
        stored.get("part") in (None, own.get("part"))
        and ("betas" in stored) == ("betas" in own)
        and len(stored["params"]) == len(own["params"])
        and all(
            getattr(moment, "shape", ()) in ((), own["params"][index].shape)
            for index, moments in state["state"].items()
            for moment in moments.values()
        )
    )


class CompositeOptimizer(Optimizer):
    """Shows its members' parameter groups as its own, and steps them all."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = members
        groups = [group for member in members for group in member.param_groups]
        # Schedulers of momentum look here for what every group has.
        shared = set.intersection(*(set(member.defaults) for member in members))
        super().__init__(groups, {key: members[0].defaults[key] for key in shared})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def state_dict(self) -> dict[str, Any]:
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # The members may be in another order, since older checkpoints followed the config's.
        states = list(state_dict["members"])
        for member in self.members:
            fitting = [index for index, state in enumerate(states) if _belongs_to(state, member)]
            if not fitting:
                raise ValueError(f"No stored state fits {member}.")
            member.load_state_dict(states.pop(fitting[0]))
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
        parts = {config.get("prefix", ""): part for part, config in self.optimizers.items()}
        parameters: dict[str, list[nn.Parameter]] = {part: [] for part in parts.values()}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                prefixes = [prefix for prefix in parts if name.startswith(prefix)]
                if not prefixes:
                    raise InputError(f"No optimizer's prefix matches the parameter {name}.")
                parameters[parts[max(prefixes, key=len)]].append(parameter)
        # Sorted as in a dumped config, so that a run resumed from one sums its gradient norm alike.
        members = [self._build(part, owned) for part, owned in sorted(parameters.items()) if owned]
        optimizer = CompositeOptimizer(members)
        wrapper = OPTIM_WRAPPERS.build(self.wrapper, default_args={"optimizer": optimizer})
        wrapper.base_param_settings = None  # parts have no common "base_lr" to log
        return wrapper

    def _build(self, part: str, parameters: list[nn.Parameter]) -> Optimizer:
        config = {key: value for key, value in self.optimizers[part].items() if key != "prefix"}
        if config["type"] in _FUSABLE:
            config.setdefault("fused", True)
        group = {"params": parameters, "part": part}  # the log names each rate by its part
        return OPTIMIZERS.build(config, default_args={"params": [group]})
