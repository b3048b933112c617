"""What every request passes through: limits on size, number and time, and errors as JSON."""

import asyncio
import contextlib
import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from transformer_jax.errors import UserError
from transformer_jax.serving.limits import Refusal

log = logging.getLogger(__name__)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status for an error, and its body in OpenAI's form."""
    status, message, param = 400, str(error), None
    if isinstance(error, Refusal):
        status, param = error.status, error.param
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif not isinstance(error, UserError):
        log.error("A request failed.", exc_info=error)
        status, message = 500, "The server failed. Its log has the cause."
    kind = {429: "rate_limit_error", 500: "server_error"}.get(status, "invalid_request_error")
    return status, {"error": {"message": message, "type": kind, "param": param, "code": None}}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    headers = {"Retry-After": "1"} if status == 429 else getattr(error, "headers", None)
    return JSONResponse(body, status, headers)


class Gate:
    """ASGI middleware that reads a POST's body, and cancels its handler if the client leaves.

    The handler finds the body in `request.state.body`. `request.state.cleanup` is an `ExitStack`
    that is closed however the request ends.
    """

    def __init__(self, app: ASGIApp, max_requests: int, max_bytes: int, seconds: float) -> None:
        self._app, self._max_requests = app, max_requests
        self._max_bytes, self._seconds = max_bytes, seconds
        self._requests = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        responding = False

        async def send_in_time(message: Message) -> None:
            nonlocal responding
            responding = True
            async with asyncio.timeout(self._seconds):
                await send(message)

        self._requests += 1
        try:
            if self._requests > self._max_requests:
                raise Refusal(f"The server has {self._max_requests} requests. Try again soon.", 429)
            request = Request(scope, receive)
            request.state.body = await self._read(request)
            with contextlib.ExitStack() as request.state.cleanup:
                await self._handle(scope, receive, send_in_time)
        except ClientDisconnect:
            pass
        except Exception as error:
            if not responding:
                await error_response(error)(scope, receive, send)
            elif not isinstance(error, TimeoutError):
                raise
        finally:
            self._requests -= 1

    async def _read(self, request: Request) -> bytes:
        body = bytearray()
        self._check_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(self._seconds):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
        except TimeoutError:
            raise Refusal(f"The request did not arrive in {self._seconds} seconds.", 408) from None
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_bytes:
            raise Refusal(f"A request may have {self._max_bytes:,} bytes. Split it.", 413)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        """After the body, the only message that can be received is that the client has left."""
        handler = asyncio.ensure_future(self._app(scope, asyncio.Future, send))
        departure = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([handler, departure], return_when=asyncio.FIRST_COMPLETED)
            if handler.done():
                handler.result()
        finally:
            handler.cancel()
            departure.cancel()
