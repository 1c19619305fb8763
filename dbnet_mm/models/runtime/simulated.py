"""A stand-in for a GPU, so that its code paths can be tested on any machine.

The device "sim" computes on the CPU, under CUDA's rules. It refuses to mix devices and to run an
operator that CUDA lacks, autocasts by CUDA's lists, draws random numbers of its own, and notes each
time that the host would have had to wait. It says nothing about speed or about a GPU's rounding.

:func:`install` changes torch for good, so call it in a process of its own.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import mmengine.device.utils
import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

from dbnet_mm.models.runtime.waits import note_wait

NAME = "sim"
aten = torch.ops.aten

# The host needs a value from these, if only the size of their result.
_WAITING = frozenset(
    "_local_scalar_dense equal allclose nonzero masked_select bincount nms _unique _unique2 "
    "unique_dim unique_consecutive _linalg_check_errors histc".split()
)
_INDEXING = frozenset(("index", "index_put", "index_put_", "_index_put_impl_"))
_NEED_FLOATS = frozenset(
    "mm bmm addmm baddbmm convolution avg_pool2d upsample_bilinear2d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa".split()
)
# From the "CUDA Op-Specific Behavior" of torch.amp. The CPU's lists differ.
_AUTOCAST_DOWN = "conv1d conv2d linear matmul mm bmm addmm baddbmm einsum prelu lstm_cell"
_AUTOCAST_DOWN += " scaled_dot_product_attention"
_AUTOCAST_UP = "layer_norm group_norm softmax log_softmax softplus exp expm1 log log2 log1p pow"
_AUTOCAST_UP += " rsqrt reciprocal sum prod cumsum linalg_vector_norm cdist smooth_l1_loss"
_AUTOCAST_UP += " binary_cross_entropy_with_logits"


class _ThreadState(threading.local):
    on_side_stream = False  # its waits do not hold up the model
    recording: "Graph | None" = None


_THREAD = _ThreadState()
_GENERATOR = torch.Generator()  # a GPU draws other numbers than the CPU, from the same seed


class SimulatedTensor(Tensor):
    """Claims to be on the device. Its values are in the CPU tensor ``content``."""

    content: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, content: Tensor) -> "SimulatedTensor":
        layout = content.shape, content.stride(), content.storage_offset()
        tensor = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=content.dtype, device=torch.device(NAME, 0)
        )
        tensor.content = content
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{NAME}:{self.content!r}"

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "data":  # as Module.to assigns it
            self.content = value.content

    def tolist(self) -> list:
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, _types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return _dispatch(op, *args, **kwargs or {})


def _on_host(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, SimulatedTensor)


def _wait(cause: str) -> None:
    if _THREAD.recording:
        raise RuntimeError(f"{cause} is not permitted while a graph is being recorded.")
    if not _THREAD.on_side_stream:
        note_wait(cause)


def _check_copy(source: Tensor, to_host: bool, non_blocking: bool) -> None:
    if not source.numel() or _on_host(source) == to_host:
        return
    if to_host and non_blocking:
        raise RuntimeError("A non-blocking download would be read before it has arrived.")
    if not non_blocking or _THREAD.recording:
        _wait("a download" if to_host else "a blocking upload")


def _check_operator(op: Any, args: tuple, kwargs: dict) -> None:
    name, operands = op.overloadpacket.__name__, tree_leaves((args, kwargs))
    if name in _INDEXING and not _on_host(args[0]):
        operands = list(args[2:])  # indices may come from the host
        for index in args[1]:
            if index is not None and (_on_host(index) or index.dtype == torch.bool):
                _wait("indexing by a mask or by the host's indices")
    changes_host = op._schema.is_mutable and _on_host(kwargs.get("out", args[0]))
    if changes_host or any(_on_host(value) and value.dim() for value in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    if name in _NEED_FLOATS and not args[0].is_floating_point():
        raise RuntimeError(f"CUDA does not implement {op} for {args[0].dtype}.")
    if not _cuda_has(op):
        raise RuntimeError(f"CUDA does not implement {op}.")
    if name in _WAITING or (name == "repeat_interleave" and not kwargs.get("output_size")):
        _wait(name)


@cache
def _cuda_has(op: Any) -> bool:
    """Only a CUDA build of torch can tell, and only for its own operators."""
    if op.namespace != "aten" or not torch.backends.cuda.is_built():
        return op.namespace not in ("mkldnn", "onednn", "quantized")
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CUDA")


def _compute(op: Any, args: tuple, kwargs: dict) -> Any:
    args, kwargs = tree_map_only(SimulatedTensor, lambda tensor: tensor.content, (args, kwargs))
    kwargs |= {"device": "cpu"} if kwargs.get("device") else {}
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_GENERATOR.get_state())
        result = op(*args, **kwargs)
        _GENERATOR.set_state(torch.get_rng_state())
    return result


def _dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Check one operator, and run it on the CPU."""
    if op is aten.record_stream.default:
        return None
    if op is aten._copy_from.default:
        op, args = aten.copy_.default, (args[1], args[0], *args[2:])
    to_host = kwargs.get("device") == torch.device("cpu")
    if op is aten.copy_.default:
        _check_copy(args[1], _on_host(args[0]), any(args[2:]))
    elif op is aten._to_copy.default:
        _check_copy(args[0], to_host, kwargs.get("non_blocking", False))
    else:
        _check_operator(op, args, kwargs)

    result = _compute(op, args, kwargs)
    if _THREAD.recording:
        _THREAD.recording.steps.append((op, args, kwargs, result))
    given = {
        id(getattr(value, "content", value)): value
        for value in tree_leaves((args, kwargs))
        if isinstance(value, Tensor)
    }

    def on_device(content: Tensor) -> Tensor:
        if (changed := given.get(id(content))) is None:
            return SimulatedTensor(content)
        if (changed.shape, changed.stride()) != (content.shape, content.stride()):
            changed.data = SimulatedTensor(content)
        return changed

    return result if to_host else tree_map_only(Tensor, on_device, result)


class Graph:
    """As ``torch.cuda.CUDAGraph``: a replay reads and writes the memory that was recorded."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, tuple, dict, Any]] = []

    def replay(self) -> None:
        for op, args, kwargs, recorded in self.steps:
            if op.is_view or op.overloadpacket is aten.empty:
                continue
            result = _compute(op, args, kwargs)
            for old, new in zip(tree_leaves(recorded), tree_leaves(result), strict=True):
                if isinstance(old, Tensor) and old is not new:
                    old.copy_(new)


class Stream(torch.Stream):
    """As ``torch.cuda.Stream``. All work is done at once, so there is nothing to wait for."""

    def __new__(cls, *_: Any, **__: Any) -> "Stream":
        return super().__new__(cls, "cpu")

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def synchronize(self) -> None:
        _wait("synchronize")


@contextmanager
def _thread_set(name: str, value: Any) -> Iterator[None]:
    before = getattr(_THREAD, name)
    setattr(_THREAD, name, value)
    try:
        yield
    finally:
        setattr(_THREAD, name, before)


class _DeviceModule(backend_registration._DummyBackendModule):
    """``torch.sim``, with the parts of ``torch.cuda`` that we use."""

    CUDAGraph, Stream = Graph, Stream

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def manual_seed_all(self, seed: int) -> None:
        _GENERATOR.manual_seed(seed ^ 1)

    def synchronize(self, _device: Any = None) -> None:
        _wait("synchronize")

    def current_stream(self, _device: Any = None) -> Any:
        return Stream()

    def device(self, _device: Any) -> Any:
        return _thread_set("recording", _THREAD.recording)

    def stream(self, _stream: Any) -> Any:
        return _thread_set("on_side_stream", True)

    def graph_pool_handle(self) -> None:
        return None

    def graph(self, graph: Graph, **_: Any) -> Any:
        return _thread_set("recording", graph)


def _autocast(op: Any, is_lowered: bool, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME) if is_lowered else torch.float32

    def cast(tensor: Tensor) -> Tensor:
        is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if is_cast else tensor

    with torch.autocast(NAME, enabled=False):
        args, kwargs = tree_map_only(SimulatedTensor, cast, (args, kwargs))
        return op(*args, **kwargs)


@cache
def _register() -> tuple[torch.library.Library, ...]:
    """The registrations last only as long as the libraries, which the cache keeps."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _DeviceModule())
    every, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    # An operator that makes a tensor has no argument of our class to dispatch on.
    every.fallback(_dispatch, "PrivateUse1")
    for op in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
        own.impl(op, partial(_dispatch, op), "PrivateUse1")

    every.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, is_lowered in ((_AUTOCAST_DOWN, True), (_AUTOCAST_UP, False)):
        for packet in (getattr(aten, name) for name in names.split()):
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
                    own.impl(op, partial(_autocast, op, is_lowered), "AutocastPrivateUse1")
    return every, own


def install() -> torch.device:
    """Add the device to torch, and make it the one that mmengine trains and tests on."""
    _register()
    mmengine.device.utils.DEVICE = NAME
    return torch.device(NAME, 0)
