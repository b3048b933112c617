"""One sequence for each slot, token by token: greedy or sampled."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from transformer_jax.inference.ranking import best_tokens
from transformer_jax.inference.rules import Rules, is_end
from transformer_jax.inference.state import Method, Options, State
from transformer_jax.layers.dropout import fold, random_bits
from transformer_jax.models.text import Decodable

Logits = Float[Array, "slots vocabulary"]


def step(
    model: Decodable, method: Method, state: State, guesses: Int[Array, "slots n"] | None = None
) -> State:
    """Adds a token to each active slot, and one more for each guess that proves right in turn.

    A token's randomness depends on its position alone, so guesses never change the output.
    """
    if guesses is None:
        hidden, cache = model.extend(state.sequences.newest, state.active.astype(int), state.cache)
        return _append(state._replace(cache=cache), model.logits(hidden), state.active, method)

    ids = jnp.hstack([state.sequences.newest, guesses])
    hidden, cache = model.extend(ids, state.active * ids.shape[1], state.cache)

    def verify(carry: tuple[State, Array], column: tuple[Array, Array]) -> tuple[object, None]:
        (state, right), (logits, fed) = carry, column
        right &= state.active & (state.sequences.newest[:, 0] == fed)
        return (_append(state, logits[:, None], right, method), right), None

    columns = model.logits(hidden).swapaxes(0, 1), ids.T
    (new, _), _ = jax.lax.scan(verify, (state._replace(cache=None), state.active), columns)  # type: ignore[arg-type]
    added = new.sequences.lengths[:, 0] - state.sequences.lengths[:, 0]
    return new._replace(cache=dataclasses.replace(cache, lengths=state.cache.lengths + added))  # type: ignore[no-any-return]


def _append(
    state: State,
    logits: Float[Array, "slots 1 vocabulary"],
    takes: Bool[Array, "slots"],
    method: Method,
) -> State:
    options, length = state.options, state.sequences.lengths[:, 0]
    keys = jax.vmap(fold)(options.key, length)
    rules = Rules.of(logits, state.sequences, options, method)
    chosen = jax.lax.cond(
        rules.is_usual & jnp.all(options.temperature == 0),
        lambda: _argmax(rules.logits[:, 0]),
        lambda: choose(rules.apply(lambda x, _: x[:, 0], normalised=False), keys, options),
    )[:, None]
    sequences = state.sequences.appended(chosen, rules.logprobs(0 * chosen, chosen), takes)
    ends = takes & (is_end(chosen[:, 0], method) | (length + 1 >= options.pause_length))
    return state._replace(sequences=sequences, active=state.active & ~ends)


def choose(logits: Logits, keys: UInt32[Array, "slots 2"], options: Options) -> Int[Array, "slots"]:
    """Each slot's next token, drawn with its own key. Temperature 0 takes the likeliest."""
    return jax.lax.cond(  # type: ignore[no-any-return]
        jnp.any(options.temperature > 0),
        lambda: _sample(logits, keys, options),
        lambda: _argmax(logits),
    )


def _argmax(x: Logits) -> Int[Array, "slots"]:
    return best_tokens(x[:, None], jnp.zeros((len(x), 1)), 1)[2][:, 0]


def _sample(logits: Logits, keys: UInt32[Array, "slots 2"], options: Options) -> Array:
    """The Gumbel-max trick, within `top_k` and `top_p`, without sorting the vocabulary.

    If the winner has `top_p` or more of the probability above it, then it is outside the nucleus,
    and so is every token that is no likelier. The best of the rest is tried next.
    """
    samples = options.temperature[:, None] > 0
    logits -= logits.max(axis=1, keepdims=True)
    logits /= jnp.where(samples, options.temperature[:, None], 1)
    logits = jax.lax.cond(
        jnp.any(options.top_k > 0), functools.partial(_top_k, k=options.top_k), lambda x: x, logits
    )
    bits = jax.vmap(lambda key: random_bits(key, logits.shape[1:]))(keys)
    uniform = ((bits >> 9).astype(jnp.float32) + 0.5) * 2.0**-23
    noisy, chances = logits - samples * jnp.log(-jnp.log(uniform)), jnp.exp(logits)
    nucleus = options.top_p * chances.sum(axis=1)

    def try_next(search: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, floor, _ = search
        winner = _argmax(jnp.where(logits > floor, noisy, -jnp.inf))
        level = jnp.take_along_axis(logits, winner[:, None], axis=1)
        outside = jnp.sum(chances, axis=1, where=logits > level) >= nucleus
        outside &= (level[:, 0] > floor[:, 0]) & (level[:, 0] < 0)
        return winner, jnp.where(outside[:, None], level, floor), outside.any()

    start = jnp.zeros(len(logits), int), jnp.full((len(logits), 1), -jnp.inf), jnp.bool(True)
    return jax.lax.while_loop(lambda search: search[2], try_next, start)[0]  # type: ignore[no-any-return]


def _top_k(logits: Logits, k: Int[Array, "slots"]) -> Logits:
    """Keeps the k largest of logits that are at most 0, or all where k is 0.

    Magnitudes order as their bits do, so the k-th is found bit by bit.
    """
    sizes = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.int32)

    def next_bit(index: int, found: Array) -> Array:
        trial = found | (1 << (30 - index))
        return jnp.where(jnp.sum(sizes < trial[:, None], axis=1) < k, trial, found)

    kth = jax.lax.fori_loop(0, 31, next_bit, jnp.zeros_like(k))
    return jnp.where((sizes <= kth[:, None]) | (k[:, None] == 0), logits, -jnp.inf)
