"""Sends the package's messages to standard error."""

import logging
import sys


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time, as the progress bar and notebooks replace it.
        print(self.format(record), file=sys.stderr, flush=True)


def show_messages(quiet: bool = False) -> None:
    """Does nothing if the user has given the `transformer_jax` logger a handler."""
    logger = logging.getLogger("transformer_jax")
    if not logger.handlers:
        logger.addHandler(_ToStandardError())
        logger.propagate = False
        logger.setLevel(logger.level or (logging.WARNING if quiet else logging.INFO))
