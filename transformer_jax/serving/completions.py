"""Responses in the form of OpenAI's completions and chat completions, whole or as events."""

import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import JSONResponse, Response, StreamingResponse

from transformer_jax.serving.choices import Choices, Piece
from transformer_jax.serving.gate import describe
from transformer_jax.serving.schemas import OpenAIBody

Json = dict[str, Any]


class Completion:
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, body: OpenAIBody, choices: Choices) -> None:
        self._body, self._choices = body, choices
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def response(self) -> Response:
        pieces = self._choices.pieces()
        if not self._body.stream:
            choices = list(map(self._choice, sorted([piece async for piece in pieces])))
            return JSONResponse(self._header | {"choices": choices, "usage": self._choices.usage})
        first = await anext(pieces)  # Until then, a refusal can still have its HTTP status.
        headers = {"Cache-Control": "no-cache"}
        return StreamingResponse(self._events(first, pieces), 200, headers, "text/event-stream")

    async def _events(self, first: Piece, rest: AsyncIterator[Piece]) -> AsyncIterator[str]:
        try:
            yield _event(self._header | {"choices": [self._choice(first)]})
            async for piece in rest:
                yield _event(self._header | {"choices": [self._choice(piece)]})
        except Exception as error:
            yield _event(describe(error)[1])
            return
        if self._body.stream_options.include_usage:
            yield _event(self._header | {"choices": [], "usage": self._choices.usage})
        yield "data: [DONE]\n\n"

    def _choice(self, piece: Piece) -> Json:
        logprobs = None if piece.tokens is None else self._logprobs(piece.tokens)
        ending = {"logprobs": logprobs, "finish_reason": piece.finish_reason}
        return {"index": piece.choice, **self._text(piece), **ending}

    def _text(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, tokens: list[Json]) -> Json:
        texts = [token["token"] for token in tokens]
        return {
            "tokens": texts,
            "token_logprobs": [token["logprob"] for token in tokens],
            "text_offset": list(itertools.accumulate(map(len, texts), initial=0))[:-1],
            "top_logprobs": None,
        }


class ChatCompletion(Completion):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, body: OpenAIBody, choices: Choices) -> None:
        super().__init__(model, body, choices)
        self._begun: set[int] = set()

    def _text(self, piece: Piece) -> Json:
        """Clients join the strings of a choice's deltas, so only the first has the role."""
        role = {} if piece.choice in self._begun else {"role": "assistant"}
        self._begun.add(piece.choice)
        return {"delta" if self._body.stream else "message": role | {"content": piece.text}}

    def _logprobs(self, tokens: list[Json]) -> Json:
        content = [
            {key: token[key] for key in ("token", "logprob")}
            | {"bytes": list(token["token"].encode()), "top_logprobs": []}
            for token in tokens
        ]
        return {"content": content}


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"
