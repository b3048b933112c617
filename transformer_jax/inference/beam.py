"""One step of beam search for every slot."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from transformer_jax.inference.ranking import best_tokens, take, top_k
from transformer_jax.inference.rules import Rules, is_end
from transformer_jax.inference.state import Method, Search, Sequences, State
from transformer_jax.models.text import Decodable


def step(model: Decodable, method: Method, state: State) -> State:
    assert state.search is not None
    options, active, old, beams = state.options, state.active, state.search, method.beams
    hidden, cache = model.extend(state.sequences.newest, active.astype(int), state.cache)
    rules = Rules.of(model.logits(hidden), state.sequences, options, method)

    # With this many candidates, `beams` of them go on even if every beam could also end.
    count = beams * min(1 + len(method.end_tokens), model.vocabulary)
    totals, parents, tokens = rules.apply(
        lambda scores, shifts: best_tokens(scores, shifts + old.totals, count),
        normalised=True,
        renormalize=method.renormalize,
    )
    logprobs = rules.logprobs(parents, tokens)

    def candidates(chosen: Int[Array, "slots n"]) -> Sequences:
        token, logprob, parent = take((tokens, logprobs, parents), chosen)
        return take(state.sequences, parent).appended(token, logprob, active)

    def penalised(totals: Array, length: Int[Array, "slots"]) -> Array:
        generated = (length - options.start).astype(jnp.float32)
        return (totals.T / generated**options.length_penalty).T

    length = state.sequences.lengths[:, 0] + 1
    at_limit = length >= options.pause_length
    ended = is_end(tokens, method) | at_limit[:, None]
    finishing = jnp.where((ended & active[:, None])[:, :beams], totals[:, :beams], -jnp.inf)
    finishing = jnp.where(finishing > -jnp.inf, penalised(finishing, length), -jnp.inf)
    scores, order = top_k(jnp.hstack([old.scores, finishing]), beams)
    order = order[:, : method.n_best]
    best = jax.tree.map(
        lambda earlier, new: jnp.where((order < beams).T, earlier.T, new.T).T,
        take(old.best, order),
        candidates(order - beams),
    )

    totals, kept = top_k(jnp.where(ended, -jnp.inf, totals), beams)
    # A log-probability only falls, so this is the most that any beam can still score.
    longest = jnp.where(options.length_penalty > 0, options.pause_length, length)
    done = at_limit | (penalised(totals[:, 0], longest) <= scores[:, method.n_best - 1])
    if method.early_stopping is True:
        done |= scores[:, -1] > -jnp.inf
    elif method.early_stopping is False:
        done |= penalised(totals[:, 0], length) <= scores[:, -1]
    cache = cache.follow(take(parents, kept))
    return State(options, active & ~done, candidates(kept), Search(totals, scores, best), cache)
