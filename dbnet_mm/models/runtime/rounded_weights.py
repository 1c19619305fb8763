"""A published tower's weights in 8 bits, on disk, so that the next process need not round them.

It is only ever a cache: a file that is missing, damaged or out of date is made again.
"""

import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from dbnet_mm import __version__
from dbnet_mm.models.runtime.int8 import RoundedWeight, round_weight
from dbnet_mm.utils.files import atomic_file, cache_root
from dbnet_mm.utils.weights import stamp_of


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _read(path: Path, stamp: str) -> dict[str, Tensor]:
    with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
        if file.metadata() == {"stamp": stamp}:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    return {}


def _write(path: Path, stamp: str, tensors: dict[str, Tensor]) -> None:
    with suppress(OSError, SafetensorError), atomic_file(path) as draft:
        save_file(tensors, draft, {"stamp": stamp})


def rounded_weights(
    layers: dict[str, nn.Linear], tower: str, origin: Path | None
) -> dict[str, RoundedWeight]:
    """Each layer's weight in 8 bits. They are kept only if ``origin``, their file, is known."""
    if origin is None:
        return {name: round_weight(layer.weight) for name, layer in layers.items()}
    path = cache_root() / "int8" / f"{_digest(f'{tower} {origin}')[:32]}.safetensors"
    stamp = _digest(f"{__version__} {list(layers)} {stamp_of([origin])}")
    fields = RoundedWeight._fields
    if not (tensors := _read(path, stamp)):
        for name, layer in layers.items():
            names = (f"{name}.{field}" for field in fields)
            tensors.update(zip(names, round_weight(layer.weight), strict=True))
        # The first photo need not wait for the disk.
        threading.Thread(target=_write, args=(path, stamp, tensors)).start()
    return {name: RoundedWeight(*(tensors[f"{name}.{f}"] for f in fields)) for name in layers}
