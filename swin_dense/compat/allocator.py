"""glibc keeps the gaps that freed tensors leave in its heap, which adds a gigabyte to a large training step."""

import ctypes
import platform
from functools import cache


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == 'glibc' else None


def release_free_memory() -> None:
    """Give those gaps back to the system. Filling them again takes time."""
    if library := _glibc():
        library.malloc_trim(0)
