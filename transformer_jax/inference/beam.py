"""One step of beam search for every slot."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.inference.rules import Logits, is_end, under_rules
from transformer_jax.inference.state import Method, Search, Sequences, State
from transformer_jax.models.text import Decodable

T = TypeVar("T")


def step(model: Decodable, method: Method, state: State) -> State:
    assert state.search is not None
    options, active, old, beams = state.options, state.active, state.search, method.beams
    hidden, cache = model.extend(state.sequences.newest, active.astype(int), state.cache)
    logits = model.logits(hidden)
    normalisers = jax.nn.logsumexp(logits, axis=2, keepdims=True)

    # With this many candidates, `beams` of them go on even if every beam could also end.
    count = beams * min(1 + len(method.end_tokens), model.vocabulary)
    totals, parents, tokens = under_rules(
        lambda logprobs: _best(logprobs + old.totals[..., None], count),
        logits - normalisers,
        state.sequences,
        options,
        method,
    )
    logit = _take(logits.reshape(len(logits), -1), parents * model.vocabulary + tokens)
    logprobs = logit - _take(normalisers[..., 0], parents)

    def candidates(chosen: Int[Array, "slots n"]) -> Sequences:
        token, logprob, parent = _take((tokens, logprobs, parents), chosen)
        return _take(state.sequences, parent).appended(token, logprob, active)

    def penalised(totals: Array, length: Int[Array, "slots"]) -> Array:
        generated = (length - options.start).astype(jnp.float32)
        return (totals.T / generated**options.length_penalty).T

    length = state.sequences.lengths[:, 0] + 1
    at_limit = length >= options.pause_length
    ended = is_end(tokens, method) | at_limit[:, None]
    finishing = jnp.where((ended & active[:, None])[:, :beams], totals[:, :beams], -jnp.inf)
    finishing = jnp.where(finishing > -jnp.inf, penalised(finishing, length), -jnp.inf)
    scores, order = _top_k(jnp.hstack([old.scores, finishing]), beams)
    order = order[:, : method.n_best]
    best = jax.tree.map(
        lambda earlier, new: jnp.where((order < beams).T, earlier.T, new.T).T,
        _take(old.best, order),
        candidates(order - beams),
    )

    totals, kept = _top_k(jnp.where(ended, -jnp.inf, totals), beams)
    # A log-probability only falls, so this is the most that any beam can still score.
    longest = jnp.where(options.length_penalty > 0, options.pause_length, length)
    done = at_limit | (penalised(totals[:, 0], longest) <= scores[:, method.n_best - 1])
    if method.early_stopping is True:
        done |= scores[:, -1] > -jnp.inf
    elif method.early_stopping is False:
        done |= penalised(totals[:, 0], length) <= scores[:, -1]
    cache = cache.follow(_take(parents, kept))
    return State(options, active & ~done, candidates(kept), Search(totals, scores, best), cache)


def _take(arrays: T, index: Int[Array, "slots n"]) -> T:
    """Entries of the second axis, for each slot its own."""

    def of_slot(x: Array, chosen: Array) -> Array:
        return x.at[chosen].get(mode="clip", wrap_negative_indices=False)

    return jax.tree.map(lambda x: jax.vmap(of_slot)(x, index), arrays)  # type: ignore[no-any-return]


def _top_k(x: Float[Array, "slots n"], k: int) -> tuple[Array, Array]:
    """Without the barrier, XLA may fuse what follows into a full sort."""
    return tuple(jax.lax.optimization_barrier(jax.lax.top_k(x, k)))  # type: ignore[return-value]


def _best(totals: Logits, count: int) -> tuple[Array, Array, Array]:
    """The highest totals of each slot, with their beams and tokens.

    They lie in the `count` blocks with the highest maxima, so only those blocks are ranked.
    """
    slots, beams, vocabulary = totals.shape
    size = max(2 ** round(math.log2(beams * vocabulary / count) / 2), 1)
    padded = jnp.pad(totals, ((0, 0), (0, 0), (0, -vocabulary % size)), constant_values=-jnp.inf)
    blocks = padded.reshape(slots, -1, size)
    _, chosen = _top_k(blocks.max(axis=2), min(count, blocks.shape[1]))
    best, within = _top_k(_take(blocks, chosen).reshape(slots, -1), count)
    parents, tokens = jnp.divmod(
        _take(chosen, within // size) * size + within % size, padded.shape[2]
    )
    return best, parents, jnp.minimum(tokens, vocabulary - 1)
