"""One thread that generates for all clients, so that their sequences share batches."""

import collections
import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError

from jax.sharding import Mesh

from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference.engine import Engine
from transformer_jax.inference.requests import Request
from transformer_jax.inference.session import Session
from transformer_jax.inference.shapes import token_bytes
from transformer_jax.inference.state import Method
from transformer_jax.models.text import Decodable

STEPS_BETWEEN_ADMISSIONS = 4
MAX_ENGINES = 2
"""Beyond this many, an idle engine is dropped with its cache."""
CACHE_HEADROOM = 4
"""An engine plans its cache for outputs of a usual length. It may grow to this many times that."""
BURST_GAP, LONGEST_BURST = 0.003, 0.05
"""An idle scheduler waits this many seconds for a next request, to start a burst as one batch."""


@dataclasses.dataclass(eq=False)
class Order:
    """The sequences of one call. Cancelling the future frees their slots."""

    model: Decodable
    mesh: Mesh
    requests: Sequence[Request]
    future: Future[None] = dataclasses.field(default_factory=Future)
    started: int = 0
    finished: int = 0

    def end(self, error: BaseException | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # Its client may have left just now.
            self.future.set_exception(error) if error else self.future.set_result(None)


class Scheduler(Session):
    """Any thread may `submit`. Only the scheduler's own touches the engines."""

    def __init__(self, draft: Decodable | None = None) -> None:
        super().__init__(draft)
        self._inbox: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._waiting: collections.deque[Order] = collections.deque()
        self._running: dict[Request, Order] = {}
        self._closed = False
        self._thread = threading.Thread(target=self._work, name="scheduler", daemon=True)
        self._thread.start()

    @property
    def sequences(self) -> int:
        """How many are in the engines."""
        return len(self._running)

    def submit(self, order: Order) -> None:
        self._inbox.put(order)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        while not self._closed:
            self._receive()
            for request in [r for r, order in self._running.items() if order.future.done()]:
                del self._running[request]
                self._use_engine(Method.of(request.config), Engine.cancel, request)
            self._admit()
            for method in list(self._engines):
                self._use_engine(method, self._step)

    def _receive(self) -> None:
        idle = not (self._waiting or self._running)
        orders = [self._inbox.get()] if idle else []
        deadline = time.monotonic() + idle * LONGEST_BURST
        with contextlib.suppress(queue.Empty):
            while True:
                orders.append(self._inbox.get(time.monotonic() < deadline, BURST_GAP))
        self._closed = None in orders
        self._waiting.extend(filter(None, orders))

    def _admit(self) -> None:
        """Orders take turns, a sequence each, so that a long document holds up nobody."""
        while self._waiting:
            order = self._waiting[0]
            if order.future.done() or order.started == len(order.requests):
                self._waiting.popleft()
                continue
            request = order.requests[order.started]
            if self._running and not _fit_together(order, [*self._running, request]):
                return
            order.started += 1
            self._waiting.rotate(-1)
            try:
                self.engine(order.model, order.mesh, Method.of(request.config)).submit(request)
            except Exception as error:
                order.end(error)
                continue
            self._running[request] = order
            if request.outputs:  # It had nothing to generate.
                self._finish(request)

    def _step(self, engine: Engine) -> None:
        if engine.busy:
            for request in engine.step(STEPS_BETWEEN_ADMISSIONS):
                self._finish(request)
        elif len(self._engines) > MAX_ENGINES:
            del self._engines[engine.method]

    def _finish(self, request: Request) -> None:
        order = self._running.pop(request)
        order.finished += 1
        if order.finished == len(order.requests):
            order.end()

    def _use_engine(self, method: Method, action: Callable[..., None], *arguments: object) -> None:
        """An engine that fails takes its own sequences with it. Later ones get a new engine."""
        try:
            if method in self._engines:
                action(self._engines[method], *arguments)
        except Exception as error:
            del self._engines[method]
            for request in [r for r in self._running if Method.of(r.config) == method]:
                self._running.pop(request).end(error)


def _fit_together(order: Order, requests: Sequence[Request]) -> bool:
    """Whether the cache would stay in bounds. Every slot grows as long as the longest sequence."""
    config, platform, devices = order.model.config, DEFAULT.platform, order.mesh.size
    rows = sum(request.config.beams for request in requests)
    length = min(max(len(request.prompt) + request.limit for request in requests), config.context)
    return (
        rows <= 2 * platform.decode_rows * devices
        and rows * length * token_bytes(config) <= CACHE_HEADROOM * platform.cache_bytes * devices
    )


class Job(Session):
    """The session of one call to the model. It hands the call's sequences to the scheduler."""

    def __init__(self, scheduler: Scheduler, check: Callable[[Request], None]) -> None:
        super().__init__(scheduler.draft)
        self.requests: list[Request] = []
        self._scheduler, self._check = scheduler, check
        self._stopped: set[int] = set()
        self._order: Order | None = None
        self._cancelled = False

    def run(self, model: Decodable, mesh: Mesh, requests: Sequence[Request]) -> None:
        order = self._order = Order(model, mesh, requests)
        for request in requests:
            self._check(request)
            if request.on_token:
                request.on_token = self._guarded(request.on_token, order, len(self.requests))
            self.requests.append(request)
        if self._cancelled:
            raise CancelledError
        self._scheduler.submit(order)
        order.future.result()

    def cancel(self) -> None:
        self._cancelled = True
        if self._order:
            self._order.future.cancel()

    @property
    def reached_limit(self) -> bool:
        """Whether an output was cut off, with no end token or stop string."""
        return any(
            len(tokens := request.outputs[0].tokens) >= request.limit
            and not set(tokens[-1:]) & set(request.config.end_tokens or ())
            and index not in self._stopped
            for index, request in enumerate(self.requests)
        )

    def _guarded(
        self, listener: Callable[[int], bool | None], order: Order, index: int
    ) -> Callable[[int], bool]:
        """A listener runs in the scheduler's thread, where its failure would hit every client."""

        def on_token(token: int) -> bool:
            try:
                if not listener(token):
                    return False
            except Exception as error:
                order.end(error)
            self._stopped.add(index)
            return True

        return on_token
