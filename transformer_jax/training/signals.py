"""SIGTERM and Ctrl-C ask the loop to save and stop."""

import signal
import threading
from typing import Any, NoReturn


class StopRequests:
    """Records SIGTERM and SIGINT in `received`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.received = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _frame: object) -> None:
        if self.received and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.received = number


def stop_as(number: int) -> NoReturn:
    """Ends as the signal would have, so that a scheduler sees an unfinished job."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
