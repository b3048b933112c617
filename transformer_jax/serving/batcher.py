"""Joins concurrent calls of a task that does not generate into one batch."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from transformer_jax.tasks.base import Result

Options = dict[str, Any]


class Call(NamedTuple):
    inputs: list[Any]
    options: Options
    future: Future[list[Result]]


class Batcher:
    """The calls that arrive while one batch runs make up the next, so none waits for a timer."""

    def __init__(self, predict: Callable[[list[Any], Options], list[Result]], size: int) -> None:
        """A batch has at most `size` inputs, unless one call has more."""
        self._predict, self._size = predict, size
        self._waiting: collections.deque[Call] = collections.deque()
        self._thread = ThreadPoolExecutor(1, "batcher")

    def submit(self, inputs: list[Any], options: Options) -> Future[list[Result]]:
        call = Call(inputs, options, Future())
        self._waiting.append(call)
        self._thread.submit(self._run_next_batch)
        return call.future

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _run_next_batch(self) -> None:
        calls: list[Call] = []
        while self._waiting and (not calls or self._can_join(calls, self._waiting[0])):
            call = self._waiting.popleft()
            if call.future.set_running_or_notify_cancel():
                calls.append(call)
        if calls:
            self._run(calls)

    def _can_join(self, calls: list[Call], call: Call) -> bool:
        size = sum(len(x.inputs) for x in (*calls, call))
        return call.options == calls[0].options and size <= self._size

    def _run(self, calls: list[Call]) -> None:
        try:
            results = self._predict([x for call in calls for x in call.inputs], calls[0].options)
        except Exception as error:
            if len(calls) == 1:
                calls[0].future.set_exception(error)
            else:  # The batch is halved until the call at fault is alone.
                self._run(calls[: len(calls) // 2])
                self._run(calls[len(calls) // 2 :])
            return
        for call in calls:
            call.future.set_result(results[: len(call.inputs)])
            results = results[len(call.inputs) :]
