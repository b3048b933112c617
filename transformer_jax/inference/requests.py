"""What goes into the engine, and what comes out."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.state import Options

WINDOW_STEPS = 8
"""Once a model's context is full, its window moves on by an eighth of the context at a time."""


class Output(NamedTuple):
    tokens: list[int]
    """With the end token, if one came."""
    logprobs: list[float]


@dataclasses.dataclass(eq=False)
class Request:
    """One sequence to generate. The engine fills in `outputs`, the best first."""

    prompt: Sequence[int]
    """What the decoder reads first. For an encoder-decoder it begins with the start token."""
    limit: int
    """The most tokens to generate."""
    config: DecodeConfig
    number: int = 0
    """A sample depends on this and on the config's seed."""
    source: np.ndarray | None = None
    """For a model with an encoder: ids, or for speech, the encoder's output."""
    on_token: Callable[[int], bool | None] | None = None
    """Is called with each token as it is chosen, except under beam search. True ends the output."""
    outputs: list[Output] = dataclasses.field(default_factory=list)


def options_of(config: DecodeConfig, start: Any, limit: Any, pause: Any, number: Any) -> Options:
    """The options of one slot, or with arrays, of several."""
    key = config.seed or 0, number
    greedy = config.top_k == 1
    return Options(
        start=start,
        min_length=(config.min_new_tokens + start).clip(config.min_length),
        max_length=start + limit,
        pause_length=pause,
        forced_first_token=-1 if config.forced_first_token is None else config.forced_first_token,
        forced_last_token=-1 if config.forced_last_token is None else config.forced_last_token,
        top_k=config.top_k or 0,
        top_p=config.top_p or 1.0,
        temperature=0.0 if greedy else config.temperature,
        repetition_penalty=config.repetition_penalty,
        length_penalty=config.length_penalty,
        key=key,
    )  # type: ignore[arg-type]


OPTION_TYPES = Options(*["int32"] * 7, *["float32"] * 4, "uint32")  # type: ignore[arg-type,call-arg]


class Running:
    """A request in a slot, with its tokens so far."""

    def __init__(self, request: Request, context: int) -> None:
        self.request, self.context = request, context
        self.tokens = list(request.prompt)
        self.logprobs: list[float] = []
        self.max_length = len(request.prompt) + request.limit
        self.length = len(self.tokens)
        """On the device. Under beam search the host does not follow the tokens."""
        self.begin_window()

    def begin_window(self) -> None:
        """The model reads as much of the text's end as leaves space for the next tokens."""
        self.length, self.unread = len(self.tokens), 0
        if self.length > self.context:
            step = min(self.max_length - self.length, max(self.context // WINDOW_STEPS, 1))
            self.unread = self.length + step - 1 - self.context
        self.pause_length = min(self.max_length, self.unread + self.context + 1)

    @property
    def options(self) -> Options:
        request, start = self.request, np.int32(len(self.request.prompt))
        number = request.number % 2**32
        return options_of(request.config, start, request.limit, self.pause_length, number)

    def extend(self, tokens: list[int], logprobs: list[float]) -> bool:
        """Takes over new tokens, and says whether the request's listener has ended the output."""
        listener = self.request.on_token if self.request.config.beams == 1 else None
        if listener is None:
            self.tokens += tokens
            self.logprobs += logprobs
            return False
        for token, logprob in zip(tokens, logprobs, strict=True):
            self.tokens.append(token)
            self.logprobs.append(logprob)
            if listener(token):
                return True
        return False

    @property
    def output(self) -> Output:
        return Output(self.tokens[len(self.request.prompt) :], list(self.logprobs))

    @property
    def is_complete(self) -> bool:
        ended = bool(self.logprobs) and self.tokens[-1] in (self.request.config.end_tokens or ())
        return ended or len(self.tokens) >= self.max_length
