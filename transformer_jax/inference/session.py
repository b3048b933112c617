"""Which engine runs a task's requests."""

import contextlib
import contextvars
import itertools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from jax.sharding import Mesh

from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference.engine import Engine
from transformer_jax.inference.guessing import DraftGuesser, Guesser
from transformer_jax.inference.requests import Request
from transformer_jax.inference.state import Method
from transformer_jax.models.text import Decodable

SHARED_FROM = 64
"""The fewest requests for each engine when several share the work."""


class Session:
    """Keeps its engines from call to call, and with them the caches of earlier prompts.

    It serves one model, and one thread at a time. `draft` is a smaller model that guesses ahead.
    """

    def __init__(self, draft: Decodable | None = None) -> None:
        self.draft = draft
        self._engines: dict[Method, Engine] = {}

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Meanwhile, `run_requests` in this thread goes to this session."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

    def engine(self, model: Decodable, mesh: Mesh, method: Method) -> Engine:
        if method not in self._engines:
            guesser = Guesser()
            if self.draft is not None:
                guesser = DraftGuesser(Engine(self.draft, mesh, method).run)
            self._engines[method] = Engine(model, mesh, method, guesser)
        return self._engines[method]

    def run(self, model: Decodable, mesh: Mesh, requests: Sequence[Request]) -> None:
        method = Method.of(requests[0].config)
        try:
            engines = [self.engine(model, mesh, method)]
            if self.draft is None and mesh.size == 1:
                count = min(DEFAULT.platform.engines, len(requests) // SHARED_FROM)
                engines += [Engine(model, mesh, method, Guesser()) for _ in range(count - 1)]
            _run_together(engines, requests)
        except BaseException:  # After Ctrl-C, for one, its state may be half updated.
            self._engines.pop(method, None)
            raise


def _run_together(engines: list[Engine], requests: Sequence[Request]) -> None:
    """Deals the requests out. The first engine runs in this thread, and each other in its own."""
    failed = threading.Event()

    def finish(engine: Engine) -> None:
        try:
            while engine.busy and not failed.is_set():
                engine.step()
        except BaseException:
            failed.set()
            raise

    for engine, request in zip(itertools.cycle(engines), requests):
        engine.submit(request)
    with ThreadPoolExecutor(len(engines)) as pool:
        others = [pool.submit(finish, engine) for engine in engines[1:]]
        finish(engines[0])
        for other in others:
            other.result()


_active: contextvars.ContextVar[Session | None] = contextvars.ContextVar("session", default=None)


def active_session() -> Session | None:
    return _active.get()


def run_requests(model: Decodable, mesh: Mesh, requests: Sequence[Request]) -> None:
    """Fills in each request's outputs. Their configs may differ only in what `Options` holds."""
    if requests:
        # The longest sources go first, so that few slots stand empty while the last ones finish.
        by_length = sorted(
            requests, key=lambda x: len(x.prompt) if x.source is None else -len(x.source)
        )
        (active_session() or Session()).run(model, mesh, by_length)
