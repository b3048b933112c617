"""Generates the choices of one completion side by side, and hands over their text as it comes."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from transformer_jax.serving.batcher import Options
from transformer_jax.serving.scheduler import Job
from transformer_jax.serving.service import Service
from transformer_jax.tasks.base import Result
from transformer_jax.tasks.text import generation


class Piece(NamedTuple):
    """Some of a choice's text. Its last piece has the further fields."""

    choice: int
    text: str
    finish_reason: str | None = None
    tokens: list[dict[str, Any]] | None = None
    """Each with `token` and `logprob`, if they were asked for."""


class Choices:
    """`n` choices for each prompt. Without `stream`, each is a single piece."""

    def __init__(
        self,
        service: Service,
        prompts: Sequence[Any],
        n: int,
        options: Options,
        stream: bool,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._service, self._n, self._stream = service, n, stream
        self._decode = service.check(len(prompts) * n, options)
        if self._decode.seed is None:
            self._decode = self._decode.replace(seed=secrets.randbelow(2**31))
        self._loop = asyncio.get_running_loop()
        # The scheduler never waits for a slow client. The limit on new tokens bounds this queue.
        self._events: asyncio.Queue[Piece | BaseException] = asyncio.Queue()
        self._jobs: list[Job] = []
        for choice, prompt in enumerate(prompt for prompt in prompts for _ in range(n)):
            job, future = service.start(functools.partial(self._generate, choice, prompt), cleanup)
            future.add_done_callback(functools.partial(self._on_done, choice))
            self._jobs.append(job)

    async def pieces(self) -> AsyncIterator[Piece]:
        unfinished = len(self._jobs)
        while unfinished:
            piece = await self._events.get()
            if isinstance(piece, BaseException):
                raise piece
            unfinished -= piece.finish_reason is not None
            yield piece

    @property
    def usage(self) -> dict[str, int]:
        """Each prompt counts once, however many choices it has."""
        prompt = sum(
            len(request.prompt if request.source is None else request.source)
            for job in self._jobs[:: self._n]
            for request in job.requests
        )
        new = sum(len(request.outputs[0].tokens) for job in self._jobs for request in job.requests)
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def _generate(self, choice: int, prompt: Any) -> Piece:
        """Runs in a worker thread. A sample's number in its prompt's choices seeds it."""
        predictor: Any = self._service.predictor
        inputs, results = {choice % self._n: prompt}, list[Result]()

        def predict(on_text: generation.OnText | None = None) -> list[Result]:
            arguments = predictor.model, predictor.mesh, inputs, self._decode, on_text
            results.extend(predictor.task.predict(*arguments))
            return results

        def write(text: str) -> None:
            if text:
                self._loop.call_soon_threadsafe(self._events.put_nowait, Piece(choice, text))

        if self._stream:
            generation.stream_text(predict, write)
        else:
            predict()
        return Piece(
            choice, "" if self._stream else results[0]["text"], None, results[0].get("tokens")
        )

    def _on_done(self, choice: int, future: asyncio.Future[Piece]) -> None:
        if future.cancelled():
            return
        if error := future.exception():
            self._events.put_nowait(error)
        else:
            reason = "length" if self._jobs[choice].reached_limit else "stop"
            self._events.put_nowait(future.result()._replace(finish_reason=reason))
