"""What the mechanisms share in which a query reads only some keys."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.layers.attention import kernels
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kernels import Heads, Scoring
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.mechanisms.full import Stateful
from transformer_jax.layers.dropout import fold


@dataclasses.dataclass(frozen=True)
class Sparse(Stateful):
    """Its state is a few entries of keys and values, and 1 + the position that each stands for."""

    @abc.abstractmethod
    def entries(self, capacity: int) -> int:
        """The entries that a sequence of this length needs."""

    @abc.abstractmethod
    def entry(self, position: Int[Array, "rows"]) -> tuple[Int[Array, "rows"], Array | float]:
        """Where a new token goes, and the share of that entry that it takes over."""

    def empty_state(
        self, rows: int, capacity: int, kv_heads: int, head_dim: int, dtype: Any
    ) -> tuple[Array, ...]:
        zeros = jnp.zeros((rows, kv_heads, self.entries(capacity), head_dim), dtype)
        return zeros, zeros, jnp.zeros((rows, self.entries(capacity)), jnp.int32)

    def step(
        self,
        heads: tuple[Heads, Heads, Heads],
        position: Int[Array, "rows"],
        state: tuple[Array, ...],
        scoring: Scoring,
        layout: Layout,
    ) -> tuple[Heads, tuple[Array, ...]]:
        rows, (entry, share) = jnp.arange(len(position)), self.entry(position)
        share = jnp.reshape(share, (-1, 1, 1))

        def put(old: Array, new: Heads) -> Array:
            mixed = (1 - share) * old[rows, :, entry] + share * new[:, 0]
            return old.at[rows, :, entry].set(mixed.astype(old.dtype))

        kept = put(state[0], heads[1]), put(state[1], heads[2])
        ends = state[2].at[rows, entry].set(position + 1)
        ahead = (ends - 1 - position[:, None])[:, None]
        key, value = (x.swapaxes(1, 2) for x in kept)
        output = read(heads[0], key, value, ends[:, None] > 0, ahead, scoring, layout)
        return output, (*kept, ends)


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
