"""One sequence for each row, token by token: greedy or sampled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.decoding.config import DecodeConfig, Step

Scores = Float[Array, "rows vocabulary"]
Rules = Callable[[Scores, Int[Array, "rows size"], Int[Array, ""]], Scores]
"""Changes the next token's scores, given the tokens generated so far and their count."""


class Generated(NamedTuple):
    tokens: Int[Array, "batch size"]
    """With the end token, if one came, and then zeros."""
    lengths: Int[Array, "batch"]


class _State(NamedTuple):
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


def sample(
    step: Step,
    logits: Scores,
    cache: Any,
    limits: Int[Array, "batch"],
    keys: Array,
    *,
    size: int,
    ends: tuple[int, ...],
    config: DecodeConfig,
    rules: Rules,
) -> Generated:
    """Continues from a prefill's logits and cache, until each row ends or meets its limit."""

    def extend(state: _State, logits: Scores) -> _State:
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, state.made)
        chosen = choose(rules(logits, state.tokens, state.made), step_keys, config)
        lengths = state.lengths + ~state.done
        return _State(
            state.made + 1,
            state.tokens.at[:, state.made].set(jnp.where(state.done, 0, chosen)),
            lengths,
            state.done | is_end(chosen, ends) | (lengths >= limits),
            state.cache,
        )

    def advance(state: _State) -> _State:
        logits, cache = step(state.tokens[:, state.made - 1], state.cache)
        return extend(state._replace(cache=cache), logits)

    empty = jnp.zeros((len(limits), size), jnp.int32)
    first = extend(_State(jnp.int32(0), empty, empty[:, 0], limits <= 0, cache), logits)
    last = jax.lax.while_loop(lambda state: ~jnp.all(state.done), advance, first)
    return Generated(last.tokens, last.lengths)
