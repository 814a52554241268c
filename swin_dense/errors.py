"""What the user is told: the log, and the errors that the commands print without a traceback."""

import logging

logger = logging.getLogger('swin_dense')


class UserError(ValueError):
    """A mistake in the input. The message names the file or key, and the remedy."""


class Stopped(Exception):
    """A signal asked training to stop, and it has saved its state."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.signal = signal
