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
    """For every host but the first, which would only repeat its messages."""
    _handler.setLevel(logging.WARNING)


@contextlib.contextmanager
def root_logger_preserved() -> Iterator[None]:
    """Orbax and Grain log through absl, which gives a root logger without handlers one for good.
    The program's own `logging.basicConfig` would then do nothing. So a stand-in holds the place,
    and prints warnings as Python does without any handler."""
    stand_in = _ToStandardError(logging.WARNING)
    if not logging.root.handlers:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        logging.root.removeHandler(stand_in)


def hide_repeated_write_errors() -> None:
    """A checkpoint that cannot be written gives one message, without a traceback for each array."""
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
    """Orbax logs the traceback of a failure that it also raises, and that `Saver` then explains.
    So does asyncio, for each further write that had failed by then."""
    error = record.exc_info[1] if record.exc_info else None
    is_ours = "orbax" in record.pathname or str(error).partition(": ")[2].startswith(
        ("Error writing", "Error reading")
    )
    return not (isinstance(error, OSError | ValueError) and is_ours)
