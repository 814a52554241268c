"""Launching the kernels."""

from functools import cache
from importlib import import_module
from typing import Any

import torch


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def launch(name: str, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run `programs` instances of the kernel 'module.function' on the device of the first argument."""
    with torch.cuda.device_of(arguments[0]):
        _kernel(name).run(*arguments, grid=(programs,), warmup=False, **constants)


@cache
def _kernel(name: str) -> Any:
    module, function = name.split('.')
    return getattr(import_module(f'swin_dense.fast.cuda.kernels.{module}'), function)


def count_launches() -> int:
    """Since the process started."""
    calls = _kernel.cache_info()
    return calls.hits + calls.misses
