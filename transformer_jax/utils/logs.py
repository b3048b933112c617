"""Sends the package's messages to standard error, and keeps its libraries' out of the way."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

from transformer_jax.errors import printable, redact


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # `sys.stderr` is looked up each time, as the progress bar and notebooks replace it.
        print(printable(redact(self.format(record))), file=sys.stderr, flush=True)


_handler = _ToStandardError()


def show_messages() -> None:
    """Does nothing if the user has given the `transformer_jax` logger a handler."""
    logger = logging.getLogger("transformer_jax")
    if not logger.handlers:
        logger.addHandler(_handler)
        logger.propagate = False
        logger.setLevel(logger.level or logging.INFO)


def show_only_warnings() -> None:
    """Silences progress messages. It is for hosts that would only repeat those of host 0."""
    _handler.setLevel(logging.WARNING)


@contextlib.contextmanager
def only_errors(name: str) -> Iterator[None]:
    """Silences a logger for a while, where its messages would come again."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def root_logger_preserved() -> Iterator[None]:
    """Keeps absl, which Orbax and Grain log through, from adding a handler to the root logger.

    The program's own `logging.basicConfig` would do nothing after that. So a temporary handler is
    installed, which prints warnings as Python does when there is no handler.
    """
    stand_in = _ToStandardError(logging.WARNING)
    if not logging.root.handlers:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


def hide_repeated_write_errors() -> None:
    """Hides the traceback that Orbax logs for each array of a failed save."""
    if not isinstance(sys.unraisablehook, _LateWrites):
        sys.unraisablehook = _LateWrites(sys.unraisablehook)
    for library in ("absl", "asyncio"):
        logging.getLogger(library).addFilter(_not_a_failed_write)


@dataclasses.dataclass
class _LateWrites:
    """After one write of a save has failed, the others find their event loop closed."""

    previous: Callable[[Any], Any]

    def __call__(self, report: Any) -> None:
        if report.object is not None or str(report.exc_value) != "Event loop is closed":
            self.previous(report)


def _not_a_failed_write(record: logging.LogRecord) -> bool:
    """A log filter that drops Orbax's and asyncio's tracebacks for a failed save.

    The error is also raised, and `Saver` explains it.
    """
    error = record.exc_info[1] if record.exc_info else None
    is_ours = "orbax" in record.pathname or str(error).partition(": ")[2].startswith(
        ("Error writing", "Error reading")
    )
    return not (isinstance(error, OSError | ValueError) and is_ours)
