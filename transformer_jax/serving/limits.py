"""What a server lets its clients ask for, and how it refuses the rest."""

import dataclasses

from transformer_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class Limits:
    requests: int = 256
    """The most requests that are running or waiting at one time."""
    uploads: int = 32
    """The same, for a task that takes files."""
    body_bytes: int = 2**18
    upload_bytes: int = 2**25
    inputs: int = 128
    """The most inputs, or choices, in one request."""
    prompt_tokens: int = 8192
    """The model's context is a limit too."""
    new_tokens: int = 4096
    beams: int = 8
    """Also the limit for `n_best`. Each number of beams is compiled once."""
    pixels: int = 50_000_000
    audio_seconds: int = 600
    client_seconds: float = 60
    """How long a client may take to send its request, or to take a piece of the response."""


class Refusal(UserError):
    """A client's mistake, with its HTTP status and the parameter at fault."""

    def __init__(self, message: str, status: int = 400, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param = status, param
