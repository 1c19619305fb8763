"""Finding and reading weights, without running code from them or using the network twice."""

import hashlib
import os
import pickle
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import CheckpointLoader
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from dbnet_mm.utils.errors import InputError
from dbnet_mm.utils.files import atomic_file, cache_root

WEIGHTS_FILE = "model.safetensors"
HUB_SCHEME = "hf://"  # before a name, it says that the name is Hugging Face's and not a path
_OLDER_WEIGHTS_FILE = "pytorch_model.bin"
_FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")

# Our thresholds and figures belong to these commits, whatever is published later.
PINNED_REVISIONS = {
    "google/owlvit-base-patch32": "cbc355fb364588351c5d51c7f74465e8e7ec6f72",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/resnet50.a1_in1k": "767268603ca0cb0bfe326fa87277f19c419566ef",
    "timm/vgg16.tv_in1k": "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f",
}
_PUBLISHERS = {name.partition("/")[0] for name in PINNED_REVISIONS}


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


def _weights_in(folder: Path) -> Path:
    options = [folder / WEIGHTS_FILE, folder / _OLDER_WEIGHTS_FILE]
    return next(filter(Path.is_file, options), options[0])


def _has(folder: Path, files: Sequence[str]) -> bool:
    paths = [_weights_in(folder) if file == WEIGHTS_FILE else folder / file for file in files]
    return all(map(Path.is_file, paths))


def _fetch(name: str, files: Sequence[str], optional: Sequence[str]) -> Path:
    """The local copy of a Hugging Face model. The network is used only if it is incomplete."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    revision = PINNED_REVISIONS.get(name)
    try:
        for file in (*files, _OLDER_WEIGHTS_FILE):
            cached = try_to_load_from_cache(name, file, revision=revision)
            if isinstance(cached, str) and _has(Path(cached).parent, files):
                return Path(cached).parent
        folder = snapshot_download(name, revision=revision, allow_patterns=[*files, *optional])
        if WEIGHTS_FILE in files and not _has(Path(folder), [WEIGHTS_FILE]):
            snapshot_download(name, revision=revision, allow_patterns=[_OLDER_WEIGHTS_FILE])
        return Path(folder)
    except Exception as error:  # the hub's client raises many unrelated types
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} is not a local folder, and could not be fetched from huggingface.co: {cause}"
        ) from None


def locate(name: str, files: Sequence[str], optional: Sequence[str] = ()) -> Path:
    """The folder ``name``, or a local folder with the ``files`` of that Hugging Face model."""
    if name.startswith(HUB_SCHEME):
        return _fetch(name.removeprefix(HUB_SCHEME), files, optional)
    folder = Path(name).expanduser()
    if folder.is_dir() and (name not in PINNED_REVISIONS or _has(folder, files[:1])):
        return folder
    if name.startswith((".", "/", "~")) or name.endswith(_FILE_SUFFIXES) or name.count("/") != 1:
        raise InputError(f"The model {name} does not exist.")
    # A mistyped work_dirs/run must not fetch whatever a stranger has published under that name.
    if folder.parent.is_dir() and str(folder.parent) not in _PUBLISHERS:
        raise InputError(
            f"The model {name} does not exist. If it is on Hugging Face, write {HUB_SCHEME}{name}."
        )
    return _fetch(name, files, optional)


def weights_file_of(name: str) -> Path:
    """The file ``name``, or the weights of a folder or of a Hugging Face model."""
    path = Path(name).expanduser()
    return path if path.is_file() else _weights_in(locate(name, [WEIGHTS_FILE]))


def stamp_of(files: Sequence[Path]) -> str:
    """Changes whenever one of the files is replaced or written to. It does not read them."""
    states = [(file.resolve(), file.stat()) for file in files]
    return repr([(str(file), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in states])


def remembered_digest(prefix: str, files: Sequence[Path]) -> str:
    """SHA-256 of ``prefix`` and the files' content. Unchanged files are not read again."""
    key = hashlib.sha256(os.fsencode(prefix + stamp_of(files))).hexdigest()
    note = cache_root() / "digests" / key
    with suppress(OSError):
        return note.read_text()
    digest = hashlib.sha256(prefix.encode())
    for path in files:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    with suppress(OSError), atomic_file(note) as draft:  # a read-only cache only costs time
        draft.write_text(digest.hexdigest())
    return digest.hexdigest()


def pretrained_weights(name: str) -> dict[str, Tensor]:
    """The tensors of a file, a folder or a Hugging Face model."""
    content = read_tensors(weights_file_of(name))
    return content.get("state_dict", content)


@CheckpointLoader.register_scheme(HUB_SCHEME)
def _load_from_hub(filename: str, map_location: Any = None) -> dict[str, Any]:
    """Lets a config say ``init_cfg=dict(type="Pretrained", checkpoint="hf://OWNER/NAME")``."""
    return {"state_dict": pretrained_weights(filename)}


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


def _laid_out_like(wanted: Tensor, value: Tensor) -> Tensor:
    """``value`` in the dtype and memory order of ``wanted``, without a copy if it has them."""
    if value.dtype == wanted.dtype and value.stride() == wanted.stride():
        return value
    return torch.empty_like(wanted, device=value.device).copy_(value)


def load_weights(module: nn.Module, weights: dict[str, Tensor], origin: object) -> None:
    """Load weights that fit exactly. Parameters on the meta device get their first values."""
    check_fit(module, weights, origin)
    wanted = module.state_dict()
    if any(value.is_meta for value in wanted.values()):
        ready = {name: _laid_out_like(value, weights[name]) for name, value in wanted.items()}
        module.load_state_dict(ready, assign=True)
    else:
        module.load_state_dict(weights)
