"""Which session a call to a loaded model runs in, and how its text is passed on meanwhile."""

import contextlib
import contextvars
import operator
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.session import Session, active_session
from transformer_jax.inference.state import Method
from transformer_jax.models.text import Decodable
from transformer_jax.tasks.text.generation import Write
from transformer_jax.utils.flax import nnx


class KeptSession:
    """A session that lasts from call to call, until its model's weights or the method change."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._session = Session()
        self._model: nnx.Module | None = None
        self._method: Method | None = None
        self._variables: list[nnx.Variable] = []
        self._weights: list[Any] = []

    @contextlib.contextmanager
    def active(
        self, model: nnx.Module, draft: Decodable | None, decode: DecodeConfig, keep: bool = True
    ) -> Iterator[None]:
        """Activates a session, unless the thread has one. While it is in use, others get a new one.

        So does a call without `keep`, whose cache is then freed as soon as it returns.
        """
        if active_session() is not None:
            yield
        elif keep and self._lock.acquire(blocking=False):
            try:
                with self._current(model, draft, Method.of(decode)).active():
                    yield
            finally:
                self._lock.release()
        else:
            with Session(draft).active():
                yield

    def _current(self, model: nnx.Module, draft: Decodable | None, method: Method) -> Session:
        if model is not self._model:
            nodes = (node for _, node in nnx.iter_graph(model))
            self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
            self._model, self._method = model, None
        weights = [variable.get_raw_value() for variable in self._variables]
        if method != self._method or not all(map(operator.is_, weights, self._weights)):
            self._session, self._method, self._weights = Session(draft), method, weights
        return self._session


def outside_session(write: Write) -> Write:
    """`write` without any session that is activated later, so that it may call a model itself."""
    context = contextvars.copy_context()
    return lambda text: context.run(write, text)


class _AbandonedError(Exception):
    """Nobody reads the text any more."""


def iterate(produce: Callable[[Write], object]) -> Iterator[str]:
    """Yields what `produce` writes, which runs in a thread. Closing the iterator ends it."""
    pieces: queue.SimpleQueue[str | BaseException | None] = queue.SimpleQueue()
    goes_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def write(text: str) -> None:
        if text:
            pieces.put(text)
            if not goes_on.get():  # Waiting here keeps the model idle while the reader works.
                raise _AbandonedError

    def run() -> None:
        try:
            produce(write)
            pieces.put(None)
        except BaseException as error:
            pieces.put(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True)
    is_exiting = sys.is_finalizing  # By then this module has lost its names.
    thread.start()
    try:
        while isinstance(piece := pieces.get(), str):
            yield piece
            goes_on.put(True)
        if piece is not None:
            raise piece
    finally:
        goes_on.put(False)
        if not is_exiting():  # At exit, a daemon thread no longer runs.
            thread.join()
