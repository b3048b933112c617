"""Beam search for a whole batch at once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.decoding.config import DecodeConfig, Step
from transformer_jax.decoding.rules import Rules, Scores
from transformer_jax.decoding.sampling import Generated, is_end


class _State(NamedTuple):
    made: Int[Array, ""]
    """Tokens generated so far."""
    tokens: Int[Array, "batch beams size"]
    totals: Float[Array, "batch beams"]
    """The log-probability of each unfinished beam."""
    finished: Float[Array, "batch beams"]
    """The best scores of finished sequences, in descending order."""
    best: Generated
    done: Bool[Array, "batch"]
    cache: Any


def beam_search(
    step: Step,
    logits: Scores,
    cache: Any,
    limits: Int[Array, "batch"],
    *,
    size: int,
    config: DecodeConfig,
    rules: Rules,
) -> Generated:
    """Each row's best sequence. The cache needs a `select(rows)` method, to follow the beams."""
    batch, beams = len(limits), config.beams
    ends = config.end_tokens or ()
    row = jnp.arange(batch)[:, None]

    def penalised(totals: Array, length: Array) -> Array:
        return totals / length.astype(jnp.float32) ** config.length_penalty

    def extend(state: _State, logits: Scores) -> _State:
        count, vocabulary = state.made + 1, logits.shape[-1]
        scores = rules(jax.nn.log_softmax(logits), state.tokens.reshape(-1, size), state.made)
        totals = state.totals[..., None] + scores.reshape(batch, beams, vocabulary)
        # With this many candidates, `beams` of them go on even if every beam could also end.
        wanted = beams * min(1 + len(ends), vocabulary)
        totals, flat = jax.lax.top_k(totals.reshape(batch, -1), wanted)
        parents, newest = jnp.divmod(flat, vocabulary)
        tokens = state.tokens[row, parents].at[:, :, state.made].set(newest)
        ended = is_end(newest, ends) | (count >= limits)[:, None]

        counts = ended & (jnp.arange(wanted) < beams) & ~state.done[:, None]
        scores = jnp.where(counts, penalised(totals, count), -jnp.inf)
        better = scores.max(axis=1) > state.finished[:, 0]
        winners = tokens[row[:, 0], scores.argmax(axis=1)]
        best = Generated(
            jnp.where(better[:, None], winners, state.best.tokens),
            jnp.where(better, count, state.best.lengths),
        )
        finished = jax.lax.top_k(jnp.concatenate([state.finished, scores], axis=1), beams)[0]

        totals, kept = jax.lax.top_k(jnp.where(ended, -jnp.inf, totals), beams)
        # A log-probability only falls, so this is the most that any beam can still score.
        hope = penalised(totals[:, 0], limits if config.length_penalty > 0 else count)
        done = state.done | (hope <= finished[:, 0]) | (count >= limits)
        if config.early_stopping is True:
            done |= finished[:, -1] > -jnp.inf
        elif config.early_stopping is False:
            done |= penalised(totals[:, 0], count) <= finished[:, -1]
        cache = state.cache.select((row * beams + parents[row, kept]).reshape(-1))
        return _State(count, tokens[row, kept], totals, finished, best, done, cache)

    def advance(state: _State) -> _State:
        logits, cache = step(state.tokens[:, :, state.made - 1].reshape(-1), state.cache)
        return extend(state._replace(cache=cache), logits)

    copies = jnp.repeat(jnp.arange(batch), beams)
    tokens = jnp.zeros((batch, beams, size), jnp.int32)
    nothing = jnp.full((batch, beams), -jnp.inf)
    start = _State(
        made=jnp.int32(0),
        tokens=tokens,
        totals=nothing.at[:, 0].set(0),  # The beams start out equal, so only one may count.
        finished=nothing,
        best=Generated(tokens[:, 0], tokens[:, 0, 0]),
        done=limits <= 0,
        cache=cache.select(copies),
    )
    first = extend(start, logits[copies])
    return jax.lax.while_loop(lambda state: ~jnp.all(state.done), advance, first).best
