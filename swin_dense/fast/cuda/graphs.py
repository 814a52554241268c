"""CUDA graphs of a model's inference function, for input sizes that repeat. One launch then replaces hundreds."""

import gc
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swin_dense.errors import logger
from swin_dense.fast.choose import choose

Outputs = Sequence[Any]  # tensors, or None for one that the model lacks
Function = Callable[..., Outputs]

_MOST_GRAPHS, _MOST_SIZES = 8, 1024
_SIGHTINGS = 3  # of a size before it is recorded, which costs as much as several eager calls
_MOST_VALUES = 3 * 2**22  # in a larger batch the launches hide behind the arithmetic, and a graph only holds memory
_LIBRARIES = ('torch.', 'torchvision.', 'mmengine.', 'mmcv.', 'mmdet.', 'mmseg.', 'swin_dense.')
_ATEN = torch.ops.aten
_COPIES = (_ATEN.copy_, _ATEN._to_copy)
_INDEXING = (_ATEN.index, _ATEN.index_put, _ATEN.index_put_)
_RECORDING = threading.Lock()


class Replays:
    """Mixed in before a model. Its graphs go when it trains or moves, and are neither copied nor pickled."""

    def replayed(self: Any, function: Function, settings: Any, *inputs: Tensor) -> Outputs:
        """`function(*inputs)`. It may depend on this model's weights and on `settings`, which must have a `repr`."""
        wanted = not (self.training or torch.is_grad_enabled()) and inputs[0].numel() <= _MOST_VALUES
        if not choose('CUDA graphs', inputs[0], wanted).fast:
            return function(*inputs)
        backends, dtype = torch.backends, torch.is_autocast_enabled('cuda') and torch.get_autocast_dtype('cuda')
        modes: tuple = (dtype, backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision)  # type: ignore[attr-defined]
        key = (repr(settings), modes, torch.is_inference_mode_enabled(), *((x.shape, x.dtype) for x in inputs))
        # A replay chooses no paths, so this is what lets a long run start the trial, and then record the kernels.
        key += (choose('Swin blocks', inputs[0]).path,)
        with torch.cuda.device_of(inputs[0]):
            return self.__dict__.setdefault('_graphs', GraphCache(CudaRecorder())).run(self, function, key, inputs)

    def train(self: Any, mode: bool = True) -> Any:
        if mode:
            self.__dict__.pop('_graphs', None)
        return super().train(mode)  # type: ignore[misc]

    def _apply(self: Any, *arguments: Any, **options: Any) -> Any:
        self.__dict__.pop('_graphs', None)
        return super()._apply(*arguments, **options)  # type: ignore[misc]


class GraphCache:
    """Decides what to record and what to keep. `record(model, function, inputs)` returns a stand-in for `function`."""

    def __init__(self, record: Callable[[nn.Module, Function, Sequence[Tensor]], Function]) -> None:
        self.record, self.lock, self.needed = record, threading.Lock(), _SIGHTINGS
        self.graphs: OrderedDict[Hashable, Function] = OrderedDict()
        self.seen: Counter[Hashable] = Counter()
        self.state: Any = None

    def __reduce__(self) -> tuple:
        return GraphCache, (CudaRecorder(),)

    def run(self, model: nn.Module, function: Function, key: Hashable, inputs: Sequence[Tensor]) -> Outputs:
        with self.lock:
            if key in self.graphs:
                self.graphs.move_to_end(key)
                # A graph keeps what it reads alive, so it can start at once. The model is checked while it runs.
                outputs = self.graphs[key](*inputs)
                if _state_of(model) == self.state:
                    return outputs
                self._forget()
            outputs = function(*inputs)
            if len(self.seen) >= _MOST_SIZES:
                self.seen.clear()
            self.seen[key] += 1
            if self.seen[key] == self.needed:  # so that a size which cannot be recorded is tried once
                self._add(model, function, key, inputs, outputs)
            return outputs

    def _add(
        self, model: nn.Module, function: Function, key: Hashable, inputs: Sequence[Tensor], expected: Outputs
    ) -> None:
        if (state := _state_of(model)) is None:
            return
        if state != self.state:
            self.graphs.clear()
            self.state = state
        try:
            # On other values than its first replay gets, which then shows any work that escaped the recording.
            graph = self.record(model, function, [x.flip(-1) for x in inputs])
            if not all(a is b or torch.equal(a, b) for a, b in zip(graph(*inputs), expected, strict=True)):
                raise RuntimeError('its first replay differs from the eager result')
        except RuntimeError as error:
            logger.debug(f'No CUDA graph for inputs of {tuple(inputs[0].shape)}: {error}')
            return
        self.graphs[key] = graph
        if len(self.graphs) > _MOST_GRAPHS:
            # More sizes than places: record ever more seldom, or recording would cost more than it saves.
            del self.seen[self.graphs.popitem(last=False)[0]]
            self.needed *= 2

    def _forget(self) -> None:
        self.graphs.clear()
        self.seen.clear()


def _state_of(model: nn.Module) -> list | None:
    """What a graph takes for granted, or None if the model has code from elsewhere, which a replay would skip."""
    state: list = []
    hooks = [*nn.modules.module._global_forward_hooks.values(), *nn.modules.module._global_forward_pre_hooks.values()]
    for module in model.modules():
        if module.training or 'forward' in module.__dict__ or not type(module).__module__.startswith(_LIBRARIES):
            return None
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        state += [id(module), *(x.data_ptr() for x in _tensors_of(module))]
    return state if all(str(getattr(hook, '__module__', '')).startswith('swin_dense.') for hook in hooks) else None


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [x for x in (*module._parameters.values(), *module._buffers.values()) if x is not None]


class CudaRecorder:
    """Its graphs share their memory, since they run one at a time and their outputs are copied at once."""

    def __init__(self) -> None:
        self.alive: Any = None  # a pool goes with its last graph
        self.stream: Any = None

    def __call__(self, model: nn.Module, function: Function, inputs: Sequence[Tensor]) -> Function:
        inputs, graph = [x.clone() for x in inputs], torch.cuda.CUDAGraph()
        # A recording that fails half way spoils CUDA's random generator, so what would fail is looked for first.
        with _no_cached_casts(), Watch():
            function(*inputs)
        pool = self.alive and self.alive.pool()
        # PyTorch's own stream stays on the first card that recorded. For another card it would give an empty graph,
        # whose outputs are right for this input and never change. And graphs of one stream share cuBLAS's workspace,
        # so dropping one model would free memory that another's graphs still write to.
        self.stream = self.stream or torch.cuda.Stream(inputs[0].device)
        recording = torch.cuda.graph(graph, pool, self.stream, capture_error_mode='thread_local')
        with _undisturbed(), _no_cached_casts(), recording, Watch() as watch:
            outputs = function(*inputs)
        weights = [x.untyped_storage() for module in model.modules() for x in _tensors_of(module)]
        self.alive, held = graph, (weights, watch.borrowed)

        def replay(*values: Tensor, held: Any = held) -> Outputs:
            for place, value in zip(inputs, values, strict=True):
                place.copy_(value)
            graph.replay()
            return [x if x is None else x.clone() for x in outputs]

        return replay


class Watch(TorchDispatchMode):
    """Refuses what a graph cannot hold, and collects the memory that it reads but did not make, such as caches."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int] = set()
        self.borrowed: dict[int, Any] = {}

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        result = operator(*args, **kwargs or {})
        outputs = [x for x in tree_leaves(result) if isinstance(x, Tensor)]
        if operator.overloadpacket in _INDEXING:
            waits = any(x is not None and x.dtype == torch.bool for x in args[1])
        else:
            tags = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape
            waits = any(tag in operator.tags for tag in tags) or 'nms' in operator.name()
        on_device = any(not x.is_cpu for x in inputs + outputs)
        # A single number may lie on the CPU, as fused attention's seed does, unless it is being copied.
        crosses = any(x.is_cpu and (x.dim() or operator.overloadpacket in _COPIES) for x in inputs + outputs)
        if on_device and (waits or crosses):
            raise RuntimeError(f'{operator} needs the host')
        for storage in (x.untyped_storage() for x in inputs):
            if storage.data_ptr() not in self.made:
                self.borrowed[storage.data_ptr()] = storage
        self.made.update(x.untyped_storage().data_ptr() for x in outputs)
        return result


@contextmanager
def _undisturbed() -> Iterator[None]:
    """A recording fails if another one starts, or if the collector frees a discarded model's graphs in its midst."""
    with _RECORDING:
        collects = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collects:
                gc.enable()


@contextmanager
def _no_cached_casts() -> Iterator[None]:
    """Autocast's copies of the weights would not follow later changes to them."""
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
