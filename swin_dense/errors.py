"""The error that the commands print without a traceback."""


class UserError(ValueError):
    """A mistake in the input. The message names the file or key, and the remedy."""
