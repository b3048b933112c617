"""One sequence for each row, token by token: greedy or sampled."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer_jax.inference.config import DecodeConfig, Step
from transformer_jax.inference.rules import Rules, Scores


class Generated(NamedTuple):
    tokens: Int[Array, "batch size"]
    """With the end token, if one came, and then zeros."""
    lengths: Int[Array, "batch"]


class State(NamedTuple):
    made: Int[Array, ""]
    """Tokens generated so far."""
    tokens: Int[Array, "batch size"]
    lengths: Int[Array, "batch"]
    done: Bool[Array, "batch"]
    cache: Any


def is_end(tokens: Int[Array, "*shape"], ends: tuple[int, ...]) -> Bool[Array, "*shape"]:
    return jnp.any(tokens[..., None] == jnp.array(ends, jnp.int32), axis=-1)


def choose(scores: Scores, keys: Array, config: DecodeConfig) -> Int[Array, "rows"]:
    """Each row's next token, drawn with the row's own key."""
    if config.temperature == 0 or config.top_k == 1:
        return jnp.argmax(scores, axis=-1)
    scores = (scores - scores.max(axis=-1, keepdims=True)) / config.temperature
    draw = jax.vmap(jax.random.categorical)
    if not config.top_k and config.top_p in (None, 1):
        return draw(keys, scores)
    vocabulary = scores.shape[-1]
    scores, tokens = jax.lax.top_k(scores, min(config.top_k or vocabulary, vocabulary))
    if config.top_p is not None:
        chances = jax.nn.softmax(scores)
        scores = jnp.where(jnp.cumsum(chances, axis=-1) - chances < config.top_p, scores, -jnp.inf)
    return jnp.take_along_axis(tokens, draw(keys, scores)[:, None], axis=1)[:, 0]


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Continues from a prefill's logits and cache, until each row ends or meets its limit."""

    step: Step
    limits: Int[Array, "batch"]
    keys: Array
    config: DecodeConfig
    rules: Rules

    def run(self, logits: Scores, cache: Any, size: int) -> Generated:
        first = self.begin(logits, cache, size)
        last = jax.lax.while_loop(lambda state: ~jnp.all(state.done), self.advance, first)
        return Generated(last.tokens, last.lengths)

    def begin(self, logits: Scores, cache: Any, size: int) -> State:
        empty = jnp.zeros((len(self.limits), size), jnp.int32)
        return self._extend(
            State(jnp.int32(0), empty, empty[:, 0], self.limits <= 0, cache), logits
        )

    def advance(self, state: State) -> State:
        logits, cache = self.step(state.tokens[:, state.made - 1], state.cache)
        return self._extend(state._replace(cache=cache), logits)

    def _extend(self, state: State, logits: Scores) -> State:
        keys = jax.vmap(jax.random.fold_in, (0, None))(self.keys, state.made)
        chosen = choose(self.rules(logits, state.tokens, state.made), keys, self.config)
        lengths = state.lengths + ~state.done
        return State(
            state.made + 1,
            state.tokens.at[:, state.made].set(jnp.where(state.done, 0, chosen)),
            lengths,
            state.done | is_end(chosen, self.config.end_tokens or ()) | (lengths >= self.limits),
            state.cache,
        )
