"""Where the kernels can run, and launching them."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from swin_dense.ops.linear import is_eager

SWITCH = 'SWIN_DENSE_KERNELS'
# Set this to True once `make gpu` has passed on a real GPU.
_ON_BY_DEFAULT = False


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why no kernel can run, or None if they can."""
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f'the kernels cover float32, float16 and bfloat16, not {dtype}'
    if device.type == 'cuda':
        return _gpu_obstacle(device)
    if device.type != 'cpu' or os.environ.get('TRITON_INTERPRET') != '1':
        return 'the kernels need an NVIDIA GPU, or TRITON_INTERPRET=1 set before Python starts'
    return "Triton's interpreter cannot compute in bfloat16" if dtype == torch.bfloat16 else None


@torch.compiler.assume_constant_result
def _gpu_obstacle(device: torch.device) -> str | None:
    return _probe(device)


@cache
def _probe(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return 'the kernels need an NVIDIA GPU of compute capability 8.0 or later'
    try:
        # This builds Triton's own launcher, for which it needs a C compiler and Python's headers.
        import_module('triton').runtime.driver.active.get_current_target()
    except Exception as error:
        return f'Triton cannot start ({type(error).__name__}: {error})'
    return None


def are_wanted(device: torch.device) -> bool:
    """Whether the kernels should run unasked. On a CPU that takes the switch, and Triton's interpreter."""
    return os.environ.get(SWITCH, '1' if _ON_BY_DEFAULT and device.type == 'cuda' else '0') == '1'


def runs_kernels(x: Tensor) -> bool:
    """Whether the heads' fast paths for a GPU apply to `x`."""
    return are_wanted(x.device) and is_eager() and not obstacle(x.device, x.dtype)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the GPU to finish its work."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def launch(name: str, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of the kernel 'module.function' on the device of the first argument."""
    with torch.cuda.device_of(arguments[0]):
        _kernel(name).run(*arguments, grid=(programs,), warmup=False, **constants)


@cache
def _kernel(name: str) -> Any:
    module, function = name.split('.')
    return getattr(import_module(f'swin_dense.gpu.kernels.{module}'), function)
