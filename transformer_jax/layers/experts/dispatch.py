"""Runs each token through its own experts, on one device, with no token dropped.

An assignment is one token's choice of one expert. Each expert's first assignments, a few more than
an even share, go through one batched product that reads the weights where they lie. The rest, the
overflow, go through a loop over tiles that each belong to one expert. The loop takes only as many
turns as there are tiles, so the cost follows the active experts however uneven the routing.

`jax.lax.ragged_dot` would be shorter, but on CPUs and GPUs it multiplies each token by all experts.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.hardware.compute import Compute
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.linear import in_float32

HEADROOM = 1.125
"""The batched product has this many times an even share of rows for each expert."""
Tokens = Float[Array, "tokens width"]
Gates = Float[Array, "tokens active"]


class Sizes(NamedTuple):
    capacity: int
    """Each expert's rows in the batched product."""
    tile: int
    """The rows in one turn of the loop. With 0, nothing can overflow."""

    @classmethod
    def of(cls, tokens: int, even_share: float, compute: Compute) -> "Sizes":
        def rounded(rows: float, least: int) -> int:
            return max(8 * math.ceil(rows / 8), least)

        few = compute.platform.expert_rows
        capacity = min(rounded(HEADROOM * even_share, few), tokens)
        return cls(capacity, min(rounded(even_share / 4, 4 * few), tokens - capacity))


class Queues(NamedTuple):
    """The assignments, by their index in [tokens, active], in a queue for each expert."""

    assignments: Int[Array, "assignments"]
    """The queues, one after another."""
    lengths: Int[Array, "experts"]
    slots: Int[Array, "tokens active"]
    """Each assignment's row in the batched product, or one out of range."""

    @classmethod
    def of(cls, chosen: Int[Array, "tokens active"], experts: int, capacity: int) -> "Queues":
        is_chosen = chosen[..., None] == jnp.arange(experts)
        so_far = jnp.cumsum(is_chosen.any(axis=1), axis=0, dtype=jnp.int32)
        lengths, is_here = so_far[-1], is_chosen.any(axis=2)
        ranks = jnp.take_along_axis(so_far, chosen, axis=1, mode="clip") - 1
        places = jnp.where(is_here, (jnp.cumsum(lengths) - lengths)[chosen] + ranks, chosen.size)
        indices = jnp.arange(chosen.size)
        assignments = jnp.zeros_like(indices).at[places.ravel()].set(indices, mode="drop")
        fits = is_here & (ranks < capacity)
        return cls(
            assignments, lengths, jnp.where(fits, chosen * capacity + ranks, experts * capacity)
        )

    def part(self, expert: Array, first: Array | int, size: int) -> Int[Array, "size"]:
        """A part of an expert's queue, with an index out of range after the queue's end."""
        ranks, start = first + jnp.arange(size), (jnp.cumsum(self.lengths) - self.lengths)[expert]
        found = self.assignments[start + ranks]
        return jnp.where(ranks < self.lengths[expert], found, self.slots.size)

    def fronts(self, sizes: Sizes) -> Int[Array, "experts capacity"]:
        experts = jnp.arange(len(self.lengths))
        return jax.vmap(lambda expert: self.part(expert, 0, sizes.capacity))(experts)

    def over_tiles(self, sizes: Sizes, step: Any, state: Any) -> Any:
        """Folds `step(state, expert, assignments)` over the tiles of the overflow."""
        if not sizes.tile:
            return state
        counts = -(-jnp.maximum(self.lengths - sizes.capacity, 0) // sizes.tile)
        ends = jnp.cumsum(counts)

        def turn(index: Array, state: Any) -> Any:
            expert = jnp.sum(ends <= index)
            first = sizes.capacity + (index - (ends - counts)[expert]) * sizes.tile
            return step(state, expert, self.part(expert, first, sizes.tile))

        return jax.lax.fori_loop(0, ends[-1], turn, state)


def run_experts(
    experts: FeedForward,
    x: Tokens,
    chosen: Int[Array, "tokens active"],
    gates: Gates,
    total: int,
    compute: Compute,
) -> Tokens:
    """Σ gate * expert(x) over each token's choices. A choice that is out of range adds nothing.

    Every weight of `experts` has a leading axis of the experts that are here, out of `total`.
    """
    count = len(jax.tree.leaves(experts)[0])
    is_here = (chosen >= 0) & (chosen < count)
    if chosen.size <= total:
        return _one_by_one(experts, x, chosen.clip(0, count - 1), gates * is_here, compute)
    sizes = Sizes.of(len(x), chosen.size / total, compute)
    queues = Queues.of(jnp.where(is_here, chosen, count), count, sizes.capacity)
    return _queued(sizes, compute, experts, x, gates, queues)


def _one_by_one(
    experts: FeedForward, x: Tokens, chosen: Array, gates: Gates, compute: Compute
) -> Tokens:
    """With fewer assignments than experts, as in decoding, each reads just its own weights."""

    def run(assignment: tuple[Array, Array]) -> Array:
        return _expert(experts, assignment[0], compute)(assignment[1][None])[0]

    assignments = chosen.ravel(), jnp.repeat(x, chosen.shape[1], axis=0)
    y = jax.lax.map(run, assignments) if compute.backend == "cpu" else jax.vmap(run)(assignments)
    return jnp.sum(y.reshape(*chosen.shape, -1) * gates[..., None], axis=1).astype(y.dtype)


def _expert(experts: FeedForward, index: Array, compute: Compute) -> FeedForward:
    def own(weight: Array) -> Array:
        if compute.backend == "cpu" and weight.dtype.itemsize == 2:
            return _row_as_bits(weight, index)  # type: ignore[no-any-return]
        return jax.lax.dynamic_index_in_dim(weight, index, keepdims=False)

    return jax.tree.map(own, experts)  # type: ignore[no-any-return]


@jax.custom_jvp
def _row_as_bits(weight: Array, index: Array) -> Array:
    """weight[index]. Given 16-bit floats, XLA's CPU backend may first widen every expert.

    The barrier keeps the cast to integers inside a loop, where it fuses with the slice.
    """
    weight, index = jax.lax.optimization_barrier((weight, index))
    return weight.view(jnp.uint16)[index].view(weight.dtype)


_row_as_bits.defjvps(lambda tangent, _, __, index: tangent[index], None)


def _gated(expert: FeedForward, rows: Array, gates: Float[Array, "rows"]) -> Array:
    return in_float32(lambda y, gates: y * gates[:, None], expert(rows), gates)


def _take(x: Array, index: Array) -> Array:
    return jnp.asarray(x).at[index].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _inputs(x: Tokens, gates: Gates, assignments: Array) -> tuple[Array, Array]:
    return _take(x, assignments // gates.shape[1]), _take(gates.ravel(), assignments)


def _by_token(rows: Float[Array, "experts capacity width"], queues: Queues) -> Tokens:
    """The sum of each token's rows. As a gather, it is faster than a scatter, and repeatable."""
    rows = rows.reshape(-1, rows.shape[-1])
    parts = (_take(rows, slots).astype(jnp.float32) for slots in queues.slots.T)
    return functools.reduce(jnp.add, parts).astype(rows.dtype)


def _forward(
    sizes: Sizes, compute: Compute, experts: FeedForward, x: Tokens, gates: Gates, queues: Queues
) -> tuple[Tokens, Any]:
    y, pull = jax.vjp(jax.vmap(_gated), experts, *_inputs(x, gates, queues.fronts(sizes)))
    saved = experts, x, gates, queues
    return _with_overflow(sizes, compute, y, *saved), (pull, *saved)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _queued(
    sizes: Sizes, compute: Compute, experts: FeedForward, x: Tokens, gates: Gates, queues: Queues
) -> Tokens:
    """JAX cannot differentiate a loop of unknown length, so the gradient has a loop of its own."""
    y = jax.vmap(_gated)(experts, *_inputs(x, gates, queues.fronts(sizes)))
    return _with_overflow(sizes, compute, y, experts, x, gates, queues)


def _with_overflow(
    sizes: Sizes,
    compute: Compute,
    fronts: Float[Array, "experts capacity width"],
    experts: FeedForward,
    x: Tokens,
    gates: Gates,
    queues: Queues,
) -> Tokens:
    def add(y: Tokens, index: Array, assignments: Array) -> Tokens:
        rows = _gated(_expert(experts, index, compute), *_inputs(x, gates, assignments))
        return y.at[assignments // gates.shape[1]].add(rows, mode="drop")

    return queues.over_tiles(sizes, add, _by_token(fronts, queues))  # type: ignore[no-any-return]


def _backward(sizes: Sizes, compute: Compute, saved: Any, grad: Tokens) -> Any:
    """The overflow's activations are computed again, since their number is not known."""
    pull, experts, x, gates, queues = saved
    active = gates.shape[1]

    def add(sums: Any, index: Array, assignments: Array) -> Any:
        def add_to_expert(whole: Array, own: Array) -> Array:
            return jax.lax.dynamic_update_index_in_dim(whole, whole[index] + own, index, 0)

        inputs, tokens = _inputs(x, gates, assignments), assignments // active
        grads = jax.vjp(_gated, _expert(experts, index, compute), *inputs)[1](_take(grad, tokens))
        return (
            jax.tree.map(add_to_expert, sums[0], _of_floats(grads[0])),
            sums[1].at[tokens].add(grads[1], mode="drop"),
            sums[2].at[assignments].set(grads[2], mode="drop"),
        )

    expert_grads, row_grads, gate_grads = pull(_take(grad, queues.fronts(sizes) // active))
    gate_grads = _take(gate_grads.ravel(), queues.slots.ravel())
    sums = _of_floats(expert_grads), _by_token(row_grads, queues), gate_grads
    sums = queues.over_tiles(sizes, add, sums)
    return sums[0], sums[1], sums[2].reshape(gates.shape), None


def _of_floats(grads: FeedForward) -> Any:
    """Integers, as in an int8 matrix, have no gradient to sum."""
    return jax.tree.map(lambda x: None if x.dtype == jax.dtypes.float0 else x, grads)


_queued.defvjp(_forward, _backward)
