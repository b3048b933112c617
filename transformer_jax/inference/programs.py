"""Generation as pure functions of a model and a state, which the engine compiles and schedules."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Shaped

from transformer_jax.inference import beam, sampling
from transformer_jax.inference.state import Method, Options, Search, Sequences, State
from transformer_jax.layers.attention.kv_cache import BeamState, Source
from transformer_jax.models.text import Decodable, read_source


class Shape(NamedTuple):
    """The sizes of a state. Each new one costs a compilation."""

    slots: int
    size: int
    """The tokens that a sequence can have."""
    source: tuple[int, ...] = ()
    """The shape of one input of the encoder, which is ids or else vectors."""


class Prompts(NamedTuple):
    """New sequences, and the slots that they take. A slot out of range is padding."""

    slots: Int[Array, "rows"]
    tokens: Int[Array, "rows size"]
    lengths: Int[Array, "rows"]
    cached: Int[Array, "rows"]
    """The leading tokens that the slot's cache has from an earlier sequence."""
    options: Options


class Progress(NamedTuple):
    """What the host reads back."""

    steps: Int[Array, ""]
    active: Bool[Array, "slots"]
    lengths: Int[Array, "slots"]
    outputs: Sequences
    found: Bool[Array, "slots n_best"]
    """False where a search has fewer sequences than `n_best`."""


def empty_state(
    model: Decodable, method: Method, shape: Shape, capacity: int | None = None
) -> State:
    """By default, the cache holds no more tokens than the model's context."""
    slots, size, source = shape
    cache = model.empty_cache(slots, method.beams, capacity or min(size, model.config.context))
    if source:
        inputs = jnp.zeros((slots, *source), "float32" if source[1:] else "int32")
        shapes = jax.eval_shape(read_source, model, inputs, jnp.zeros((slots, source[0]), bool))
        cache = dataclasses.replace(cache, sources=jax.tree.map(jnp.zeros_like, shapes))

    def sequences(count: int) -> Sequences:
        tokens = jnp.zeros((slots, count, size), "int32")
        return Sequences(tokens, tokens.astype("float32"), tokens[..., 0])

    whole, real = jnp.zeros(slots, "int32"), jnp.ones(slots, "float32")
    options = Options(*[whole] * 7, real, 0 * real, real, real, jnp.zeros((slots, 2), "uint32"))  # type: ignore[call-arg]
    scores = jnp.zeros((slots, method.beams), "float32")
    search = Search(scores, scores, sequences(method.n_best)) if method.beams > 1 else None
    return State(options, whole > 0, sequences(method.beams), search, cache)


def resized(model: Decodable, method: Method, shape: Shape, state: State, kept: Array) -> State:
    """The state in another shape. `kept` has the old slot of each new one, or one out of range."""

    def fitted(x: Array, like: Any) -> Array:
        return _padded_or_cut(x.at[kept].get(mode="fill", fill_value=x.dtype.type(0)), like)

    shapes = jax.eval_shape(lambda: empty_state(model, method, shape))
    return jax.tree.map(fitted, state, shapes)  # type: ignore[no-any-return]


def _padded_or_cut(x: Array, like: Any) -> Array:
    """x with the sizes of `like`, in all axes but the first."""
    widths = [(0, new - old, 0) for new, old in zip(like.shape, x.shape, strict=True)]
    return jax.lax.pad(x, x.dtype.type(0), [(0, 0, 0), *widths[1:]])


def admit(state: State, prompts: Prompts, sources: tuple[Source, ...] = ()) -> State:
    """Starts sequences. `prefill` must then read each one's tokens up to its last."""

    def put(old: Array, new: Shaped[Array, "rows ..."]) -> Array:
        new = new.reshape(new.shape[:1] + (1,) * (old.ndim - new.ndim) + new.shape[1:])
        return old.at[prompts.slots].set(new.astype(old.dtype), mode="drop")

    zero, search, cache = jnp.zeros_like(prompts.lengths), state.search, state.cache
    fresh = Sequences(prompts.tokens, zero, prompts.lengths)
    if search is not None:
        nothing = jnp.full(search.totals.shape[1], -jnp.inf) + zero[:, None]
        # The beams start out equal, so only one of them may count.
        search = jax.tree.map(put, search, Search(nothing.at[:, 0].set(0), nothing, fresh))
    cache = dataclasses.replace(
        cache,
        layers=[
            jax.tree.map(lambda x: put(x, zero), layer) if isinstance(layer, BeamState) else layer
            for layer in cache.layers
        ],
        lengths=put(cache.lengths, prompts.cached),
        sources=jax.tree.map(lambda x, new: put(x, _padded_or_cut(new, x)), cache.sources, sources),
    )
    return State(
        jax.tree.map(put, state.options, prompts.options),
        put(state.active, prompts.lengths < prompts.options.pause_length),
        jax.tree.map(put, state.sequences, fresh),
        search,
        cache,
    )


def prefill(
    model: Decodable,
    state: State,
    slots: Int[Array, "rows"],
    ids: Int[Array, "rows chunk"],
    counts: Int[Array, "rows"],
) -> State:
    """Reads a chunk of the prompts of some slots."""
    rows = jax.tree.map(lambda x: x.at[slots].get(mode="clip"), state.cache).with_beams(1)
    rows = model.extend(ids, counts, rows)[1].with_beams(state.cache.beams)
    own, rows = (dataclasses.replace(cache, sources=()) for cache in (state.cache, rows))
    cache = jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), own, rows)
    return state._replace(cache=dataclasses.replace(cache, sources=state.cache.sources))


def advance(
    model: Decodable, method: Method, state: State, max_steps: Array, min_active: Array
) -> tuple[State, Progress]:
    """Takes steps while more than `min_active` slots are active and each has space for a token."""
    step = beam.step if method.beams > 1 else sampling.step

    def goes_on(loop: tuple[Array, State]) -> Array:
        steps, (_, active, sequences, *_) = loop
        full = active & (sequences.lengths[:, 0] >= sequences.tokens.shape[2])
        return (steps < max_steps) & (active.sum() > min_active) & ~full.any()

    steps, state = jax.lax.while_loop(
        goes_on, lambda loop: (loop[0] + 1, step(model, method, loop[1])), (jnp.int32(0), state)
    )
    return state, _progress(state, steps)


def verify(
    model: Decodable, method: Method, state: State, guesses: Int[Array, "slots n"]
) -> tuple[State, Progress]:
    """One step that also checks guesses of the tokens after the newest."""
    state = sampling.step(model, method, state, guesses)
    return state, _progress(state, jnp.int32(1))


def _progress(state: State, steps: Array) -> Progress:
    outputs, found = state.sequences, state.sequences.lengths >= 0
    if state.search is not None:
        outputs = state.search.best
        found = state.search.scores[:, : outputs.lengths.shape[1]] > -jnp.inf
    return Progress(steps, state.active, state.sequences.lengths[:, 0], outputs, found)
