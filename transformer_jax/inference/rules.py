"""What the next token may be: lengths, repetition, and forced and banned tokens."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.inference.state import Method, Options, Sequences

T = TypeVar("T")
Logits = Float[Array, "slots beams vocabulary"]


def under_rules(
    choose: Callable[[Logits], T],
    logits: Logits,
    sequences: Sequences,
    options: Options,
    method: Method,
) -> T:
    """Calls `choose` on the logits as the rules leave them, which apply in transformers' order."""

    def penalised() -> T:
        penalty = options.repetition_penalty[:, None, None]
        lowered = jnp.where(logits < 0, logits * penalty, logits / penalty)
        seen = _among(_history(sequences), logits.shape[2])
        return choose(_constrained(jnp.where(seen, lowered, logits), sequences, options, method))

    return jax.lax.cond(  # type: ignore[no-any-return]
        jnp.any(options.repetition_penalty != 1),
        penalised,
        lambda: choose(_constrained(logits, sequences, options, method)),
    )


def is_end(tokens: Int[Array, "*shape"], method: Method) -> Bool[Array, "*shape"]:
    return jnp.any(tokens[..., None] == np.array(method.end_tokens, np.int32), axis=-1)


def _constrained(logits: Logits, sequences: Sequences, options: Options, method: Method) -> Logits:
    ids, length = np.arange(logits.shape[2]), sequences.lengths[:, 0]
    first = length == options.start
    banned = np.isin(ids, method.banned_tokens) | (
        (length < options.min_length)[:, None] & np.isin(ids, method.end_tokens)
    )
    if method.banned_first_tokens:
        banned |= first[:, None] & np.isin(ids, method.banned_first_tokens)
    banned = banned[:, None]
    if size := method.no_repeat_ngram_size:
        banned |= _among(_repeats(sequences, size), len(ids))

    last = (length == options.max_length - 1) & (options.forced_last_token >= 0)
    forced = jnp.where(first, options.forced_first_token, -1)
    forced = jnp.where(last, options.forced_last_token, forced)[:, None, None]
    only_forced = jnp.where(jnp.arange(len(ids)) == forced, 0.0, -jnp.inf)
    return jnp.where(forced >= 0, only_forced, jnp.where(banned, -jnp.inf, logits))


def _history(sequences: Sequences) -> Int[Array, "slots beams size"]:
    """The tokens so far, and then -1."""
    written = jnp.arange(sequences.tokens.shape[2]) < sequences.lengths[..., None]
    return jnp.where(written, sequences.tokens, -1)


def _among(tokens: Int[Array, "slots beams size"], vocabulary: int) -> Bool[Array, "slots beams _"]:
    def mark(row: Array) -> Array:
        marks = jnp.zeros(vocabulary, bool).at[row]
        return marks.set(True, mode="drop", wrap_negative_indices=False)

    return jax.vmap(jax.vmap(mark))(tokens)


def _repeats(sequences: Sequences, size: int) -> Int[Array, "slots beams size"]:
    """The tokens that have followed the latest `size - 1` tokens before, and -1 for the others."""
    history = _history(sequences)
    padded = jnp.pad(history, ((0, 0), (0, 0), (size - 1, 0)), constant_values=-1)
    same = history >= 0
    for back in range(size - 1):
        earlier = padded[..., back : back + history.shape[2]]
        latest = jnp.take_along_axis(padded, sequences.lengths[..., None] + back, 2, mode="clip")
        same &= (earlier >= 0) & (earlier == latest)
    return jnp.where(same, history, -1)
