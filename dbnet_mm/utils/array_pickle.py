"""Unpickling that builds arrays and plain containers, and runs no code from the file."""

import codecs
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from dbnet_mm.utils.errors import InputError


class _Fields(dict):
    """Stands in for mmengine's ``InstanceData``."""

    def __setstate__(self, state: dict) -> None:
        self.update(state)


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    return codecs.encode(text, "latin1")


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): np.zeros(0).__reduce__()[0],
    ("numpy.core.multiarray", "scalar"): np.float32(0).__reduce__()[0],
    ("numpy.core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): _latin1,
    ("builtins", "set"): set,
    ("builtins", "bytes"): bytes,
    ("mmengine.structures.instance_data", "InstanceData"): _Fields,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), name
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which could run code")
        return _ALLOWED[key]


def unpickle_arrays(stream: BinaryIO, path: Path) -> Any:
    try:
        return _ArrayUnpickler(stream, encoding="latin1").load()
    except Exception as error:  # damaged pickles fail in any way
        raise InputError(f"{path} is not a file of plain arrays: {error}") from None
