"""How PyTorch is computing at the moment: eagerly or into a graph, and in which type."""

import torch
from torch import Tensor

# The backbone also serves environments whose compiled mmcv ties them to an old PyTorch. They take the plain path.
HAS_FAST_PATHS = torch.__version__ >= '2.10'


def is_eager() -> bool:
    """Whether values are being computed now, as opposed to recorded into a graph."""
    return HAS_FAST_PATHS and not torch.compiler.is_compiling() and not torch.jit.is_tracing()


def is_exporting() -> bool:
    """Whether `torch.export` is recording. PyTorch 2.11 also claims so under torch.compile."""
    return HAS_FAST_PATHS and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


def computing_dtype(x: Tensor) -> torch.dtype:
    """The type that a matrix product of `x` would have."""
    device = x.device.type
    narrowed = device != 'meta' and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if narrowed else x.dtype


def has_native_bf16(device: torch.device) -> bool:
    """Whether `device` has instructions for bfloat16 products that PyTorch uses. Elsewhere they are emulated."""
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == 'cpu' and torch.backends.mkldnn.is_available() and _cpu_has('avx512_bf16')


def has_matrix_tiles() -> bool:
    """Whether the CPU has Intel's AMX."""
    return _cpu_has('amx_bf16')


def has_wide_vectors() -> bool:
    """Whether the CPU has AVX-512."""
    return _cpu_has('avx512_f')


def _cpu_has(feature: str) -> bool:
    return hasattr(torch.cpu, 'get_capabilities') and torch.cpu.get_capabilities().get(feature, False)
