"""Finding and reading weights, without running code from them or using the network twice."""

import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from dbnet_mm.utils.errors import InputError

WEIGHTS_FILE = "model.safetensors"
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def read_tensors(path: Path) -> dict[str, Any]:
    """A safetensors file, or a PyTorch file that holds only tensors and plain values."""
    if not path.is_file():
        raise InputError(f"The weights {path} do not exist.")
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and plain values. It was not loaded, "
            "since that could run code from it."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise InputError(f"{path} is damaged or not a weights file ({error}).") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not named tensors.")
    return content


def locate(name: str, files: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """The folder ``name``, or the local copy of that Hugging Face model, fetched if incomplete."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    is_path = name.startswith((".", "/", "~")) or name.endswith(_FILE_SUFFIXES)
    if is_path or name.count("/") != 1 or folder.parent.is_dir():
        raise InputError(f"The model {name} does not exist.")
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = [try_to_load_from_cache(name, file) for file in files]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        return Path(snapshot_download(name, allow_patterns=[*files, *optional]))
    except Exception as error:  # the hub's client raises many unrelated types
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a local folder, and could not be fetched from huggingface.co: {cause}"
        ) from None


def pretrained_weights(name: str) -> dict[str, Tensor]:
    """From a file, a folder with ``model.safetensors``, or a Hugging Face model name."""
    path = Path(name).expanduser()
    content = read_tensors(path if path.is_file() else locate(name, [WEIGHTS_FILE]) / WEIGHTS_FILE)
    return content.get("state_dict", content)


def check_fit(module: nn.Module, weights: dict[str, Tensor], origin: object) -> None:
    """Refuse weights that would leave part of ``module`` unset, or that belong to another."""
    wanted = module.state_dict()
    faults = [f"it lacks {key}" for key in wanted if key not in weights]
    faults += [f"the model has no {key}" for key in weights if key not in wanted]
    faults += [
        f"{key} is {tuple(getattr(weights[key], 'shape', ()))}, not {tuple(value.shape)}"
        for key, value in wanted.items()
        if key in weights and getattr(weights[key], "shape", None) != value.shape
    ]
    if faults:
        more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise InputError(f"{origin} does not fit this model: {'; '.join(faults[:3])}{more}.")


def load_weights(module: nn.Module, weights: dict[str, Tensor], origin: object) -> None:
    check_fit(module, weights, origin)
    module.load_state_dict(weights)
