"""opencv-python, which mmengine and mmcv require, links to desktop libraries that a bare server lacks."""

from collections.abc import Iterator
from contextlib import contextmanager

from swin_dense.errors import UserError


@contextmanager
def explain_missing_libraries() -> Iterator[None]:
    """Turn the loader's complaint about a shared library into the command that installs it."""
    try:
        yield
    except ImportError as error:
        if not any(name in str(error) for name in ('libGL.', 'libglib-', 'libgthread-', 'libxcb.')):
            raise
        raise UserError(
            f'OpenCV cannot start ({error}). Install its system libraries: '
            '`apt-get install libgl1 libglib2.0-0 libxcb1` on Debian and Ubuntu, '
            '`dnf install mesa-libGL glib2 libxcb` on Fedora and RHEL.'
        ) from error
