"""A loaded model that many clients use at once."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.requests import Request
from transformer_jax.runs.predictor import Predictor
from transformer_jax.serving.batcher import Batcher, Options
from transformer_jax.serving.limits import Limits, Refusal
from transformer_jax.serving.scheduler import Job, Scheduler
from transformer_jax.tasks.base import Result

T = TypeVar("T")
GENERATORS = ("decoder", "encoder-decoder", "speech encoder-decoder")
"""The values of `Task.body` for which a task's work goes through the engine."""


class Service:
    """A call that generates runs in a worker thread, which waits while the scheduler works."""

    def __init__(self, predictor: Predictor, limits: Limits) -> None:
        self.predictor, self.task, self.limits = predictor, predictor.task, limits
        self.max_requests = limits.uploads if self.task.takes_files else limits.requests
        self.scheduler = Scheduler(predictor.draft)
        self._batcher = Batcher(self._predict, limits.inputs)
        self._workers = ThreadPoolExecutor(self.max_requests, "request")

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        self._batcher.close()
        self.scheduler.close()

    def check(self, inputs: int, options: Options) -> DecodeConfig:
        """A request's settings, unless it asks for more than the limits and the server's own."""
        limits, decode = self.limits, self.predictor.config.decode
        if inputs > limits.inputs:
            raise Refusal(f"A request may have {limits.inputs} inputs or choices, not {inputs}.")
        for name, label, limit in (
            ("max_new_tokens", "new tokens", limits.new_tokens),
            ("beams", "beams", limits.beams),
            ("n_best", "alternatives", limits.beams),
        ):
            limit = max(limit, getattr(decode, name) or 0)
            if options.get(name, 0) > limit:
                raise Refusal(f"A request may ask for {limit} {label}, not {options[name]}.")
        return decode.updated(**options)

    def _check_prompt(self, request: Request) -> None:
        limit = min(self.task.context, self.limits.prompt_tokens)
        if not 0 < len(request.prompt) <= limit:
            raise Refusal(f"A prompt may have 1 to {limit} tokens, not {len(request.prompt)}.")

    def start(
        self, call: Callable[[], T], cleanup: contextlib.ExitStack
    ) -> tuple[Job, asyncio.Future[T]]:
        """Starts a call that generates. It is cancelled when `cleanup` closes."""
        job = Job(self.scheduler, self._check_prompt)

        def run() -> T:
            with job.active():
                return call()

        future = asyncio.wrap_future(self._workers.submit(run))
        cleanup.callback(job.cancel)
        cleanup.callback(future.cancel)
        return job, future

    async def predict(
        self, inputs: list[Any], options: Options, cleanup: contextlib.ExitStack
    ) -> list[Result]:
        self.check(len(inputs), options)
        if self.task.body in GENERATORS:
            return await self.start(lambda: self._predict(inputs, options), cleanup)[1]
        return await asyncio.wrap_future(self._batcher.submit(inputs, options))

    def _predict(self, inputs: list[Any], options: Options) -> list[Result]:
        # A task could take a list for one input, such as a history of items, but not an iterator.
        return self.predictor.predict(iter(inputs), **options)
