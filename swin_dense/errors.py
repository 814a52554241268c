"""What the user is told: the log, and the errors that the commands print without a traceback."""

import logging
from numbers import Integral

logger = logging.getLogger('swin_dense')


class UserError(ValueError):
    """A mistake in the input. The message names the file or key, and the remedy."""


class Stopped(Exception):
    """A signal asked training to stop, and it has saved its state."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal


def check_counts(**counts: object) -> None:
    """Refuse an option that is neither None nor a whole number of at least 1."""
    for name, value in counts.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
            raise UserError(f'--{name.replace("_", "-")} must be a whole number of at least 1, not {value!r}.')


def check_detection_cap(cap: int | None, detects: bool) -> None:
    if cap and not detects:
        raise UserError('--max-detections is for detectors, and this model labels every pixel. Leave it out.')
