"""Listens on a port."""

import contextlib
import ipaddress
import logging
import socket
import threading
from collections.abc import Iterator
from typing import Any

import jax

from transformer_jax.errors import UserError
from transformer_jax.runs.predictor import Predictor
from transformer_jax.serving.limits import Limits
from transformer_jax.utils.extras import need

log = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 5
"""How long requests may still take once the server is told to stop."""


def serve(predictor: Predictor, host: str = "127.0.0.1", port: int = 8000) -> None:
    """Serves a loaded model over HTTP until the process is interrupted.

    serve(tj.load("runs/ende"), port=8080)
    """
    with _listen(host, port) as listener:
        server = _server(predictor, Limits())
        log.info("Serving at %s. Stop with Ctrl-C.", _url(listener))
        with contextlib.suppress(KeyboardInterrupt):
            server.run([listener])


@contextlib.contextmanager
def running(
    predictor: Predictor, host: str = "127.0.0.1", port: int = 0, limits: Limits | None = None
) -> Iterator[str]:
    """Serves from a background thread meanwhile, and gives the URL. Port 0 is any free one."""
    with _listen(host, port) as listener:
        server, url = _server(predictor, limits or Limits()), _url(listener)
        thread = threading.Thread(target=server.run, args=([listener],), name="server", daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


def _server(predictor: Predictor, limits: Limits) -> Any:
    need("fastapi", "serve")
    uvicorn = need("uvicorn", "serve")
    from transformer_jax.serving.app import create_app

    if jax.process_count() > 1:
        raise UserError("A server runs on one host. Start it without the others.")
    config = uvicorn.Config(
        create_app(predictor, limits),
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # To a socket that means every interface, and an unset variable gives it.
        raise UserError("The host is empty. Give an address, such as 127.0.0.1.")
    if not 0 <= port < 2**16:
        raise UserError(f"There is no port {port}. Choose one up to 65535.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(f"Could not listen on port {port} of {host}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        log.warning("The server asks for no key, so anyone who can reach %s can use it.", host)
    return listener


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
