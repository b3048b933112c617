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


def options_for(
    configs: Sequence[DecodeConfig], starts: Any, limits: Any, pauses: Any, numbers: Any
) -> Options:
    """The options of several slots. The other arguments have an integer for each."""
    whole = np.array(list(map(_whole_settings, configs)), np.int32).T
    min_new_tokens, min_length, forced_first_token, forced_last_token, top_k = whole
    real = np.array(list(map(_real_settings, configs)), np.float32).T
    top_p, temperature, repetition_penalty, length_penalty = real
    seeds = np.array([config.seed or 0 for config in configs], np.uint32)
    keys: Any = np.stack([seeds, np.asarray(numbers).astype(np.uint32)], axis=1)
    return Options(
        start=starts,
        min_length=(starts + min_new_tokens).clip(min_length),
        max_length=starts + limits,
        pause_length=pauses,
        forced_first_token=forced_first_token,
        forced_last_token=forced_last_token,
        top_k=top_k,
        top_p=top_p,
        temperature=temperature,
        repetition_penalty=repetition_penalty,
        length_penalty=length_penalty,
        key=keys,
    )


def _whole_settings(config: DecodeConfig) -> tuple[int, ...]:
    forced = (-1 if x is None else x for x in (config.forced_first_token, config.forced_last_token))
    return config.min_new_tokens, config.min_length, *forced, config.top_k or 0


def _real_settings(config: DecodeConfig) -> tuple[float, ...]:
    temperature = 0 if config.top_k == 1 else config.temperature
    return config.top_p or 1, temperature, config.repetition_penalty, config.length_penalty


class Running:
    """A request in a slot, with its tokens so far."""

    def __init__(self, request: Request, context: int) -> None:
        self.request, self.context = request, context
        self.tokens = list(request.prompt)
        self.logprobs: list[float] = []
        self.source_length = 0 if request.source is None else len(request.source)
        self.max_length = len(request.prompt) + request.limit
        self.length = len(self.tokens)
        """On the device. Under beam search the host does not follow the tokens."""
        self.begin_window()

    @property
    def may_guess(self) -> bool:
        return self.request.config.guess_ahead and self.request.config.beams == 1

    def begin_window(self) -> None:
        """The model reads as much of the text's end as leaves space for the next tokens."""
        self.length, self.unread = len(self.tokens), 0
        if self.length > self.context:
            step = min(self.max_length - self.length, max(self.context // WINDOW_STEPS, 1))
            self.unread = self.length + step - 1 - self.context
        self.pause_length = min(self.max_length, self.unread + self.context + 1)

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
