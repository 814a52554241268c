"""What a verdict depends on, and whether the kernels can run at all."""

import ctypes
import hashlib
import os
from contextlib import suppress
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import torch

from swin_dense import __version__

_MOST_CHILDREN = 4
_CHILD_BYTES = 2 * 2**30  # on the card


@cache
def card_obstacle(device: torch.device) -> str | None:
    if device.type != 'cuda' or torch.version.hip or torch.cuda.get_device_capability(device)[0] < 8:
        return 'the kernels need an NVIDIA GPU of compute capability 8.0 or later'
    return None


@cache
def triton_obstacle() -> str | None:
    try:
        # This builds Triton's own launcher, for which it needs a C compiler and Python's headers.
        import_module('triton').runtime.driver.active.get_current_target()
    except Exception as error:
        return f'Triton cannot start ({type(error).__name__}: {" ".join(str(error).split())})'
    return None


def describe(device: torch.device) -> dict[str, str]:
    """If any of these changes, the kernels are tried afresh."""
    fast = Path(__file__).parents[1]
    sources = b''.join(path.read_bytes() for part in ('cuda', 'trial') for path in sorted(fast.glob(f'{part}/**/*.py')))
    return {
        'card': torch.cuda.get_device_name(device),
        'driver': _driver(),
        'torch': str(torch.__version__),
        'triton': _triton(),
        'swin_dense': f'{__version__} (kernels {hashlib.sha256(sources).hexdigest()[:8]})',
    }


def room_for_children(device: torch.device) -> int:
    """How many may compile at once. With two, one that hangs does not hold up the rest."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    return max(1, min(_MOST_CHILDREN, max(cores, 2), torch.cuda.mem_get_info(device)[0] // _CHILD_BYTES))


def _driver() -> str:
    version = ctypes.create_string_buffer(b'unknown', 80)
    with suppress(OSError):
        nvml = ctypes.CDLL('nvml.dll' if os.name == 'nt' else 'libnvidia-ml.so.1')
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
    return version.value.decode()


def _triton() -> str:
    """Importing it takes a second, but some builds are installed under another name."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version('triton')
    with suppress(Exception):
        return import_module('triton').__version__
    return 'none'
