"""The arrays of a batch that is being generated. Each has the slots as its first axis."""

from typing import Literal, NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.attention.kv_cache import Cache


class Method(NamedTuple):
    """The settings that shape the compiled program. Requests share a batch if these are equal."""

    beams: int
    n_best: int
    early_stopping: bool | Literal["never"]
    no_repeat_ngram_size: int
    end_tokens: tuple[int, ...]
    banned_tokens: tuple[int, ...]
    banned_first_tokens: tuple[int, ...]
    renormalize: bool

    @classmethod
    def of(cls, config: DecodeConfig) -> Self:
        searches = config.beams > 1
        return cls(
            config.beams,
            config.n_best if searches else 1,
            searches and config.early_stopping,
            config.no_repeat_ngram_size,
            config.end_tokens or (),
            config.banned_tokens or (),
            config.banned_first_tokens or (),
            searches and config.renormalize,
        )


class Options(NamedTuple):
    """The settings that each slot has for itself. Lengths count the prompt too."""

    start: Int[Array, "slots"]
    """The prompt's length."""
    min_length: Int[Array, "slots"]
    max_length: Int[Array, "slots"]
    pause_length: Int[Array, "slots"]
    """Where the model's context is full, if that comes before `max_length`."""
    forced_first_token: Int[Array, "slots"]
    forced_last_token: Int[Array, "slots"]
    """-1 for none."""
    top_k: Int[Array, "slots"]
    top_p: Float[Array, "slots"]
    temperature: Float[Array, "slots"]
    repetition_penalty: Float[Array, "slots"]
    length_penalty: Float[Array, "slots"]
    key: UInt32[Array, "slots 2"]


class Sequences(NamedTuple):
    """Each sequence has its prompt, and then the generated tokens."""

    tokens: Int[Array, "slots sequences size"]
    logprobs: Float[Array, "slots sequences size"]
    """The model's own for each generated token, before any rule or temperature."""
    lengths: Int[Array, "slots sequences"]

    def appended(self, tokens: Array, logprobs: Array, active: Bool[Array, "slots"]) -> Self:
        here = (jnp.arange(self.tokens.shape[2]) == self.lengths[..., None]) & active[:, None, None]
        return type(self)(
            jnp.where(here, tokens[..., None], self.tokens),
            jnp.where(here, logprobs[..., None], self.logprobs),
            self.lengths + active[:, None],
        )

    @property
    def newest(self) -> Int[Array, "slots sequences"]:
        return jnp.take_along_axis(self.tokens, self.lengths[..., None] - 1, 2, mode="clip")[..., 0]


class Search(NamedTuple):
    """What beam search keeps beside the unfinished beams."""

    totals: Float[Array, "slots beams"]
    """The log-probability of each unfinished beam."""
    scores: Float[Array, "slots beams"]
    """The best scores of finished sequences, in descending order."""
    best: Sequences
    """The `n_best` first of those sequences."""


class State(NamedTuple):
    options: Options
    active: Bool[Array, "slots"]
    sequences: Sequences
    """One for each beam. The cache has read all of their tokens but the newest."""
    search: Search | None
    cache: Cache
