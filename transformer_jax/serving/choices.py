"""Generates the choices of one completion side by side, and hands over their text as it comes."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from transformer_jax.serving.batcher import Options
from transformer_jax.serving.scheduler import Job
from transformer_jax.serving.service import Service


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
        service.check(len(prompts) * n, options)
        self._service, self._options, self._n = service, options, n
        self._loop = asyncio.get_running_loop()
        # The scheduler never waits for a slow client. The limit on new tokens bounds this queue.
        self._events: asyncio.Queue[Piece | BaseException] = asyncio.Queue()
        self._jobs: list[Job] = []
        for choice, (prompt, sample) in enumerate(itertools.product(prompts, range(n))):
            call = functools.partial(self._stream if stream else self._predict, choice, prompt)
            job, future = service.start(call, cleanup, sample)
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

    def _predict(self, choice: int, prompt: Any) -> Piece:
        (result,) = self._service.predict_now([prompt], self._options)
        return Piece(choice, result["text"], tokens=result.get("tokens"))

    def _stream(self, choice: int, prompt: Any) -> Piece:
        # A language model writes the prompt that it continues first, and a completion has none.
        skipped = len(self._service.task.show(prompt, {"text": ""}))

        def write(text: str) -> None:
            nonlocal skipped
            piece, skipped = Piece(choice, text[skipped:]), max(skipped - len(text), 0)
            if piece.text:
                self._loop.call_soon_threadsafe(self._events.put_nowait, piece)

        self._service.predictor.stream(prompt, write, **self._options)
        return Piece(choice, "")

    def _on_done(self, choice: int, future: asyncio.Future[Piece]) -> None:
        if future.cancelled():
            return
        if error := future.exception():
            self._events.put_nowait(error)
        else:
            reason = "length" if self._jobs[choice].reached_limit else "stop"
            self._events.put_nowait(future.result()._replace(finish_reason=reason))
