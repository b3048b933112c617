"""The endpoints."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator
from pathlib import PurePath
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from transformer_jax.errors import UserError
from transformer_jax.runs.predictor import Predictor
from transformer_jax.serving import schemas, uploads
from transformer_jax.serving.choices import Choices
from transformer_jax.serving.completions import ChatCompletion, Completion
from transformer_jax.serving.gate import Gate, error_response
from transformer_jax.serving.limits import Limits, Refusal
from transformer_jax.serving.service import Service
from transformer_jax.tasks.text.language_model import LanguageModelling
from transformer_jax.tasks.text.translation import Translation

DEFAULT_CHAT_TOKENS = 1024
"""Chat clients seldom give a limit, and expect a whole answer."""


def create_app(predictor: Predictor, limits: Limits) -> FastAPI:
    """An ASGI application that serves the model until its lifespan ends."""
    service = Service(predictor, limits)
    endpoints = Endpoints(service)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.close)

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error)

    handlers: Any = {UserError: refuse, HTTPException: refuse}
    app = FastAPI(openapi_url=None, lifespan=lifespan, exception_handlers=handlers)
    max_bytes = limits.upload_bytes if predictor.task.takes_files else limits.body_bytes
    app.add_middleware(Gate, service.max_requests, max_bytes, limits.client_seconds)
    app.get("/health")(endpoints.health)
    app.get("/v1/models")(endpoints.models)
    app.get("/v1/models/{name:path}")(endpoints.model)
    app.post("/v1/completions")(endpoints.completions)
    app.post("/v1/chat/completions")(endpoints.chat)
    app.post("/predict")(endpoints.predict)
    return app


class Endpoints:
    def __init__(self, service: Service) -> None:
        self._service, self._task = service, service.task
        path = service.predictor.origin.path
        is_folder = os.path.exists(path) or "://" in path
        self._name = PurePath(os.path.abspath(path)).name if is_folder else path
        self._model = {"id": self._name, "object": "model", "created": int(time.time())}
        self._model["owned_by"] = "transformer-jax"

    async def health(self) -> Response:
        return JSONResponse({"task": self._task.name, "running": self._service.scheduler.sequences})

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._model]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return JSONResponse(self._model)

    async def completions(self, request: Request) -> Response:
        self._check_task((LanguageModelling, Translation), "completions")
        body = _parse(schemas.CompletionBody, request)
        options = body.options() | {"token_logprobs": body.logprobs is not None}
        return await self._complete(Completion, request, body, body.prompt, options)

    async def chat(self, request: Request) -> Response:
        self._check_task((LanguageModelling,), "chat completions")
        body = _parse(schemas.ChatBody, request)
        options = body.options() | {"token_logprobs": body.logprobs}
        decode = self._service.predictor.config.decode
        if not (decode.max_new_tokens or decode.max_length):
            default = min(DEFAULT_CHAT_TOKENS, self._task.context, self._service.limits.new_tokens)
            options.setdefault("max_new_tokens", default)
        messages = [message.for_template() for message in body.messages]
        return await self._complete(ChatCompletion, request, body, [messages], options)

    async def predict(self, request: Request) -> Response:
        service, cleanup = self._service, request.state.cleanup
        if not self._task.takes_files:
            body = _parse(schemas.PredictBody, request)
            results = await service.predict(body.plain_inputs(), body.options(), cleanup)
            return JSONResponse({"results": results})
        options = schemas.PredictOptions.parse(request.query_params).options()
        with uploads.saved(request.state.body, self._task, service.limits) as path:
            (result,) = await service.predict([path], options, cleanup)
        return JSONResponse({"results": [{k: v for k, v in result.items() if k != "file"}]})

    async def _complete(
        self,
        kind: type[Completion],
        request: Request,
        body: schemas.OpenAIBody,
        prompts: list[Any],
        options: dict[str, Any],
    ) -> Response:
        self._check_name(body.model or self._name)
        options, cleanup = options | {"n_best": 1}, request.state.cleanup
        choices = Choices(self._service, prompts, body.n, options, body.stream, cleanup)
        return await kind(self._name, body, choices).response()

    def _check_name(self, name: str) -> None:
        if name != self._name:
            raise Refusal(f"This server has the model {self._name}, not {name}.", 404, "model")

    def _check_task(self, kinds: tuple[type, ...], what: str) -> None:
        if not isinstance(self._task, kinds):
            raise Refusal(f"The task {self._task.name} gives no {what}. Use /predict.", 404)


def _parse(schema: type[schemas.Body], request: Request) -> Any:
    for name in request.query_params:
        raise Refusal(f"The parameter {name} is not supported in the URL.", param=name)
    return schema.parse(request.state.body)
