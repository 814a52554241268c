"""glibc's allocator keeps too much freed memory for a large training step, and too little for a small one."""

import ctypes
import platform
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == 'glibc' else None


def release_free_memory() -> None:
    """Give back the gaps that freed tensors leave in the heap: a gigabyte in a large step. Refilling takes time."""
    if library := _glibc():
        library.malloc_trim(0)


def keep_free_memory() -> None:
    """Keep the heap's free end, whose pages each step's gradients would otherwise fetch from the system again.

    This holds for the whole process, so it is for commands only.
    """
    if library := _glibc():
        library.mallopt(_M_TRIM_THRESHOLD, 2**29)
        library.mallopt(_M_MMAP_THRESHOLD, 2**25)  # The first call stops it from rising to this by itself.
