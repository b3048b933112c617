"""What the mechanisms share in which a query reads only some keys."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.layers.attention import kernels
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kernels import Heads, Scoring
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.mechanisms.full import (
    KeysValues,
    Mechanism,
    weights_through_values,
)
from transformer_jax.layers.dropout import fold


class Slots(NamedTuple):
    """A cache in which each row has its own use for each slot."""

    memory: KeysValues
    positions: Int[Array, "batch slots"]
    """Of the token that each slot holds, or -1."""


@dataclasses.dataclass(frozen=True)
class Sparse(Mechanism, abc.ABC):
    weights = weights_through_values

    @abc.abstractmethod
    def slot(self, position: Int[Array, "batch"]) -> tuple[Int[Array, "batch"], Array | float]:
        """Where a new token goes, and the share of that slot that it takes over."""

    def fill(
        self, key: Heads, value: Heads, held: Int[Array, "batch slots"], layout: Layout
    ) -> Slots:
        """The slots after a prefill, given the position that each is to hold."""
        start = layout.places(*key.shape[:2]).starts.max(axis=1, keepdims=True)
        return Slots(KeysValues.of(take(key, start + held), take(value, start + held)), held)

    def step(
        self, query: Heads, key: Heads, value: Heads, past: Slots, scoring: Scoring, layout: Layout
    ) -> tuple[Heads, Slots]:
        assert layout.position is not None
        rows, (slot, share) = jnp.arange(len(key)), self.slot(layout.position)
        share = jnp.reshape(share, (-1, 1, 1))

        def put(old: Array, new: Heads) -> Array:
            mixed = (1 - share) * old[rows, :, slot] + share * new[:, 0]
            return old.at[rows, :, slot].set(mixed.astype(old.dtype))

        memory = KeysValues(put(past.memory.keys, key), put(past.memory.values, value))
        held = past.positions.at[rows, slot].set(layout.position)
        ahead = (held - layout.position[:, None])[:, None]
        output = read(query, *memory.heads(), held[:, None] >= 0, ahead, scoring, layout)
        return output, Slots(memory, held)


def read(
    query: Heads,
    key: Heads,
    value: Heads,
    allowed: Bool[Array, "batch queries keys"],
    ahead: Int[Array, "batch queries keys"],
    scoring: Scoring,
    layout: Layout,
) -> Heads:
    """Ordinary attention over chosen keys, each `ahead` of its query by some positions."""
    bias = 0.0 if layout.by_distance is None else jnp.moveaxis(layout.by_distance(ahead), -1, 1)
    shape = len(query), query.shape[2], *allowed.shape[1:]
    bias = jnp.broadcast_to(jnp.where(allowed[:, None], bias, -jnp.inf), shape)
    return kernels.dense(query, key, value, dataclasses.replace(scoring, mask=Mask(), bias=bias))[0]


def take(x: Array, index: Int[Array, "batch chosen"]) -> Array:
    """Some tokens of each row. An index out of range gives one that the caller must mask."""
    return jnp.asarray(x)[jnp.arange(len(x))[:, None], jnp.clip(index, 0, x.shape[1] - 1)]


def cut(x: Array, size: int) -> Array:
    """[batch, length, ...] as [blocks, batch, size, ...]. Integers are padded with -1."""
    spare = [(0, 0), (0, -x.shape[1] % size)] + [(0, 0)] * (x.ndim - 2)
    x = jnp.pad(x, spare, constant_values=-1 if x.dtype.kind == "i" else 0)
    return x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)


def joined(blocks: Float[Array, "blocks batch size heads depth"], length: int) -> Heads:
    return blocks.swapaxes(0, 1).reshape(blocks.shape[1], -1, *blocks.shape[3:])[:, :length]


def block_by_block(
    function: Callable[[Any, Scoring], Heads], blocks: Any, scoring: Scoring, length: int
) -> Heads:
    """Each block's scores are recomputed for the gradient, so few exist at one time."""

    def one(part: tuple[Any, Array]) -> Heads:
        key = None if scoring.dropout_key is None else fold(scoring.dropout_key, part[1])
        return function(part[0], dataclasses.replace(scoring, dropout_key=key))

    numbers = jnp.arange(len(jax.tree.leaves(blocks)[0]))
    together = scoring.compute.platform.sparse_blocks
    recomputed = jax.checkpoint(one, prevent_cse=False)
    return joined(jax.lax.map(recomputed, (blocks, numbers), batch_size=together), length)
