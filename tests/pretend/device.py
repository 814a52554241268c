"""An accelerator named 'pretend'. The CPU does its arithmetic, under a GPU's rules, and its work can be counted.

Its tensors mix with no others and cannot go to NumPy, and autocast casts what it casts on CUDA. It says nothing of
speed, cuDNN or Triton. PyTorch cannot forget a device, so `install` belongs in a process of its own.
"""

import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

NAME = 'pretend'
_FACTORIES = """
    _to_copy arange empty empty_strided eye full linspace ones rand randint randn randperm scalar_tensor zeros
    convolution convolution_backward
"""  # The last two would otherwise ask for a backend's own kernels.
_NARROWED = """
    addmm baddbmm bmm conv1d conv2d conv_transpose2d einsum linear matmul mm mv prelu scaled_dot_product_attention
"""
_WIDENED = """
    binary_cross_entropy_with_logits cdist cross_entropy_loss cumsum exp group_norm l1_loss layer_norm log log1p log2
    log_softmax logsumexp mse_loss nll_loss nll_loss2d pow prod reciprocal rsqrt smooth_l1_loss softmax softplus sum
    upsample_bicubic2d upsample_bilinear2d upsample_nearest2d grid_sampler
"""
_PRODUCTS = ('addmm', 'baddbmm', 'bmm', 'convolution', 'convolution_backward', 'mm')
_INDEXED = ('index', 'index_put', 'index_put_', '_index_put_impl_')
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)


@dataclass
class Counts:
    operators: list = field(default_factory=list)  # the name and the shapes of each that would launch a kernel
    waits: list = field(default_factory=list)  # each place where the host needed a value from the device
    stalls: list = field(default_factory=list)  # each place of a blocking upload, for which CUDA empties its queue too


_counts = []


@contextmanager
def counting():
    _counts.append(Counts())
    try:
        yield _counts[-1]
    finally:
        _counts.pop()


class Remote(torch.Tensor):
    """A tensor on the device. `local` has its values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = dict(strides=local.stride(), storage_offset=local.storage_offset(), dtype=local.dtype)
        remote = cls._make_wrapper_subclass(cls, local.shape, device=torch.device(NAME, 0), **layout)
        remote.local = local
        return remote

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _compute(operator, *args, **kwargs or {})

    # With these two, `Module.to` keeps each parameter's identity, as it does for a GPU.
    def __tensor_flatten__(self):
        return ['local'], None

    @classmethod
    def __tensor_unflatten__(cls, parts, *layout):
        return cls(parts['local'])

    def __repr__(self):
        return f'{NAME} {self.local}'

    def tolist(self):
        return self.cpu().tolist()


def _compute(operator, /, *args, **kwargs):
    tensors, name = [], operator.overloadpacket.__name__

    def fetch(x):
        tensors.append(x)
        return x.local if isinstance(x, Remote) else x

    local_args, local_kwargs = _map(fetch, args), {key: _map(fetch, value) for key, value in kwargs.items()}
    strangers = [x for x in tensors if x.is_cpu and x.dim()]
    is_download = args[0].is_cpu if name == 'copy_' else str(kwargs.get('device')) == 'cpu'
    if name not in ('copy_', '_to_copy') and not is_download:
        indices = args[1] if name in _INDEXED else ()
        if any(all(x is not index for index in indices) for x in strangers):
            raise RuntimeError(f'Expected all tensors to be on the same device, but {operator} got {NAME} and cpu')
    if _counts:
        waits = (is_download and name in ('copy_', '_to_copy')) or _needs_values(operator, name, args, kwargs)
        is_queued = kwargs.get('non_blocking') or (name == 'copy_' and args[2:] == (True,))
        _count(operator, tensors, waits, bool(strangers) and not is_queued)

    with torch._C._DisableAutocast():
        if name in _PRODUCTS and 'out' not in kwargs and {x.dtype for x in tensors} == {torch.bfloat16}:
            # A GPU also sums in float32 and rounds once. A CPU without bf16 would take thirty times as long.
            result = _map(torch.Tensor.bfloat16, operator(*_map(torch.Tensor.float, local_args), **local_kwargs))
        else:
            result = operator(*local_args, **local_kwargs | ({'device': 'cpu'} if 'device' in kwargs else {}))
    if is_download or result is None:
        return result
    if not operator._schema.is_mutable or operator.is_view:
        return _map(Remote, result)
    if name.endswith('_') and torch.Tag.inplace_view not in operator.tags:
        return args[0]
    return return_and_correct_aliasing(operator, args, kwargs, _map(Remote, result))


def _map(function, value):
    """Over the tensors in an operator's arguments or results. PyTorch's `tree_map` is much slower."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)([_map(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _needs_values(operator, name, args, kwargs):
    """Whether the result, or its shape, is a fact that the host has to fetch."""
    if name in _INDEXED:
        masked = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        is_fill = name != 'index' and len(args[1]) == 1 and args[2].numel() == 1
        return masked and not is_fill
    tagged = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
    return name == 'nms' or (bool(tagged) and kwargs.get('output_size') is None)


def _count(operator, tensors, waits, stalls):
    counts = _counts[-1]
    if not operator.is_view and 'empty' not in operator.__name__:
        counts.operators.append((operator.__name__, *(tuple(x.shape) for x in tensors)))
    if waits or stalls:
        callers = ((Path(frame.f_code.co_filename), line) for frame, line in traceback.walk_stack(None))
        place = next(f'{path.name}:{line}' for path, line in callers if not {'torch', 'device.py'} & {*path.parts})
        (counts.waits if waits else counts.stalls).append(f'{operator.__name__} in {place}')


def _autocast(operator, dtype, /, *args, **kwargs):
    def cast(x):
        eligible = isinstance(x, Remote) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype or torch.get_autocast_dtype(NAME)) if eligible else x

    with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
        return operator(*_map(cast, args), **kwargs)


def _overloads(names):
    """Those that make a new tensor."""
    for name in names.split():
        packet = getattr(torch.ops.aten, name)
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            if torch._C._dispatch_has_kernel(operator.name()) and not operator._schema.is_mutable:
                yield operator


class _Module(torch.utils.backend_registration._DummyBackendModule):
    """`torch.pretend`. Its random numbers are the CPU's."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


@cache  # which keeps the libraries, and so their kernels, alive
def install():
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device=...)` then uploads like any other call
    torch.autograd.set_multithreading_enabled(False)
    aten, others = torch.library.Library('aten', 'IMPL'), torch.library.Library('_', 'IMPL')
    for operator in _overloads(_FACTORIES):
        aten.impl(operator, partial(_compute, operator), 'PrivateUse1')
    if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutocastPrivateUse1):
        others.fallback(torch.library.fallthrough_kernel, 'AutocastPrivateUse1')
    for names, dtype in ((_NARROWED, None), (_WIDENED, torch.float32)):
        for operator in _overloads(names):
            aten.impl(operator, partial(_autocast, operator, dtype), 'AutocastPrivateUse1')
    return aten, others
