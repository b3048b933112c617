"""What the mechanisms share in which a query reads only some keys."""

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
from transformer_jax.layers.dropout import fold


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
