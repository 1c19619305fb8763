"""The tuned path: the image towers through ``torch.compile``, replayed as CUDA graphs.

A *bucket* is the shape of a tower's input: so many photos, each padded by its own size to the same
height and width. Wider buckets would change the features near a border. So the compiled graphs have
symbolic sizes, and two or three serve all buckets. A bucket that keeps coming back gets a CUDA
graph of its own, which launches all its kernels in one call.

Attention in windows, as in a Swin, takes many minutes to trace with symbolic sizes. Such a tower is
compiled for each of those frequent buckets, and runs the others as it is.
"""

import threading
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dbnet_mm.models.runtime.int8 import Int8Linear
from dbnet_mm.models.runtime.onednn import PackedLinear
from dbnet_mm.models.structures import ImageBatch
from dbnet_mm.utils.errors import InputError

BACKEND: str | Callable = "inductor"
# A region pathway's methods that take pixels or an ImageBatch, and never wait for the host.
TOWER_METHODS = ("feature_maps", "encode_patches")
# A recording should cost what its replays save in some 50 calls. Each also holds on to memory.
CALLS_UNTIL_FREQUENT, MOST_FREQUENT_BUCKETS = 50, 8

TowerInput = Tensor | ImageBatch


class _Recording(NamedTuple):
    """A CUDA graph, which always reads and writes the same tensors."""

    graph: Any
    inputs: Any
    outputs: Any

    def replay(self, inputs: TowerInput) -> Any:
        for own, given in zip(tree_leaves(self.inputs), tree_leaves(inputs), strict=True):
            own.copy_(given)
        self.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, self.outputs)


def _mark_sizes(inputs: TowerInput, has_one_size: bool) -> None:
    """Tell the compiler which sizes will vary, or it would compile for the first ones too."""
    pixels, *per_image = (inputs,) if isinstance(inputs, Tensor) else inputs[:3]
    for tensor in (pixels, *per_image):
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    if not has_one_size:
        torch._dynamo.maybe_mark_dynamic(pixels, (2, 3))


class CompiledTower:
    """Stands in for one of the ``TOWER_METHODS`` of a pathway.

    Args:
        method: the bound method.
        has_one_size: all photos reach it at the same height and width.
        may_record: the weights will not change any more.
    """

    def __init__(self, method: Any, has_one_size: bool, may_record: bool) -> None:
        self.method, self.has_one_size, self.may_record = method, has_one_size, may_record
        self.recordings: dict[tuple, _Recording] = {}
        self._calls: Counter[tuple] = Counter()
        self._frequent: set[tuple] = set()
        self._pool: Any = None  # the recordings share memory, as only one runs at a time
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        """A copy of the model, such as ``EMAHook``'s, must run its own weights."""
        return CompiledTower, (self.method, self.has_one_size, self.may_record)

    @cached_property
    def _is_symbolic(self) -> bool:
        has_attention = any(isinstance(m, nn.LayerNorm) for m in self.method.__self__.modules())
        return self.has_one_size or not has_attention

    @cached_property
    def _compiled(self) -> Callable:
        dynamic = None if self._is_symbolic else False
        return torch.compile(self.method, backend=BACKEND, dynamic=dynamic)

    @cached_property
    def _is_traceable(self) -> bool:
        """The compiler cannot see into the packed layers of a CPU, and would not beat them."""
        tower = self.method.__self__
        if hasattr(tower, "open"):
            tower.open()  # it may not have its layers yet
        return not any(isinstance(layer, Int8Linear | PackedLinear) for layer in tower.modules())

    def _run(self, inputs: TowerInput) -> Any:
        if self._is_symbolic:
            _mark_sizes(inputs, self.has_one_size)
        try:
            return self._compiled(inputs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            cause = str(error.inner_exception).strip().partition("\n")[0]
            raise InputError(f"Compiling failed ({cause}). Run without --compile.") from error

    def _record(self, inputs: TowerInput, device: torch.device) -> _Recording:
        gpu: Any = torch.get_device_module(device)
        inputs = tree_map_only(Tensor, Tensor.clone, inputs)
        graph, stream = gpu.CUDAGraph(), gpu.Stream(device)
        self._pool = self._pool or gpu.graph_pool_handle()
        gpu.synchronize(device)
        with gpu.stream(stream):  # libraries set up their work space at a stream's first use
            self._run(inputs)
        # Other threads are decoding photos meanwhile.
        with gpu.graph(graph, pool=self._pool, stream=stream, capture_error_mode="thread_local"):
            return _Recording(graph, inputs, self._run(inputs))

    def _note_call(self, bucket: tuple) -> bool:
        """Count it, and say whether its bucket is one of the frequent ones."""
        with self._lock:
            self._calls[bucket] += 1
            has_room = len(self._frequent) < MOST_FREQUENT_BUCKETS
            if self._calls[bucket] > CALLS_UNTIL_FREQUENT and has_room:
                self._frequent.add(bucket)
            return bucket in self._frequent

    def __call__(self, inputs: TowerInput) -> Any:
        if not self._is_traceable:
            return self.method(inputs)
        if isinstance(inputs, ImageBatch):  # the compiler would specialize on these details
            sizes, scales = inputs.sizes.contiguous(), inputs.scales.contiguous()
            inputs = inputs._replace(sizes=sizes, scales=scales, shapes=())
        pixels = inputs if isinstance(inputs, Tensor) else inputs.pixels
        device = pixels.device
        bucket = pixels.shape, device, torch.is_autocast_enabled(device.type)
        if not self._note_call(bucket):
            return self._run(inputs) if self._is_symbolic else self.method(inputs)
        gpu: Any = torch.get_device_module(device)
        if not (self.may_record and hasattr(gpu, "CUDAGraph")) or torch.is_grad_enabled():
            return self._run(inputs)
        with self._lock, gpu.device(device):
            if bucket not in self.recordings:
                self.recordings[bucket] = self._record(inputs, device)
            return self.recordings[bucket].replay(inputs)


def compile_towers(pathway: nn.Module, has_one_size: bool, may_record: bool) -> None:
    """Make each tower of a region pathway a :class:`CompiledTower`. It compiles when first used."""
    for module in pathway.modules():
        for name in TOWER_METHODS:
            if method := getattr(module, name, None):
                plain = method.method if isinstance(method, CompiledTower) else method
                setattr(module, name, CompiledTower(plain, has_one_size, may_record))
