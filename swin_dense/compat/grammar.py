"""yapf, which mmengine imports, caches its grammar on first use, and gives the file its name before its content."""

import os
from contextlib import suppress
from importlib import import_module

from swin_dense.files import cache_folder


def import_yapf_in_turn() -> None:
    """torchrun's processes start together, so on a new machine one of them could read that file while it is empty."""
    if 'LOCAL_RANK' in os.environ:
        from filelock import FileLock

        with suppress(OSError), FileLock(cache_folder() / 'yapf.lock', timeout=30):  # A cache may be read-only.
            import_module('yapf')
