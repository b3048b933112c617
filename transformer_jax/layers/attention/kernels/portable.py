"""Attention in plain JAX, for any device.

Every kernel takes queries [batch, queries, heads, head_dim], and keys and values
[batch, keys, kv_heads, head_dim]. Head h reads key/value head h // (heads / kv_heads).
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.dot_product import scaled_dot_product_attention
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.capping import soft_cap
from transformer_jax.layers.dropout import Key, fold
from transformer_jax.layers.linear import product

Heads = Float[Array, "batch length heads head_dim"]
ByDistance = Callable[[Int[Array, "*shape"]], Float[Array, "*shape heads"]]
"""Each head's bias on a score, given how far the key is ahead of the query."""
BLOCK = 128
"""Queries in a block of the blockwise kernel, and the multiple of lengths that splash needs."""


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Everything about an attention call other than its queries, keys and values."""

    scale: float
    mask: Mask = dataclasses.field(default_factory=Mask)
    bias: Float[Array, "#batch heads queries keys"] | None = None
    dropout_rate: float = 0.0
    dropout_key: Key = None
    compute: Compute = DEFAULT
    by_distance: ByDistance | None = None
    """A bias that is built only for the scores at hand, as ALiBi's and T5's are."""
    cap: float | None = None
    """Scaled scores pass through `soft_cap`."""


def dense(
    query: Heads, key: Heads, value: Heads, scoring: Scoring
) -> tuple[Heads, Float[Array, "batch heads queries keys"]]:
    """All scores at once. The only kernel that can return its weights."""
    batch, queries, heads, _ = query.shape
    keys, kv_heads = key.shape[1:3]
    # The heads that share keys become further queries, so keys and values are never repeated.
    folded = (kv_heads, heads // kv_heads * queries)
    allowed, bias = scoring.mask.dense(queries, keys), scoring.bias
    if scoring.by_distance is not None:
        ahead = scoring.mask.distances(queries, keys)
        bias = jnp.moveaxis(scoring.by_distance(ahead[None]), -1, 1)
    output, weights = scaled_dot_product_attention(
        query.swapaxes(1, 2).reshape(batch, *folded, -1),
        key.swapaxes(1, 2),
        value.swapaxes(1, 2),
        None if allowed is None else jnp.tile(allowed, (1, heads // kv_heads, 1))[:, None],
        bias=None if bias is None else bias.reshape(-1, *folded, keys),
        scale=scoring.scale,
        cap=scoring.cap,
        dropout_rate=scoring.dropout_rate,
        dropout_key=scoring.dropout_key,
        compute=scoring.compute,
    )
    output = output.reshape(batch, heads, queries, -1).swapaxes(1, 2)
    return output, weights.reshape(batch, heads, queries, keys)


def cached(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    """A few queries over a cache, with `mask.visible`. It needs no gradient.

    The scores outnumber the outputs, so it is the outputs that are divided by the sum.
    """
    (batch, queries, heads, _), (keys, kv_heads) = query.shape, key.shape[1:3]
    assert scoring.mask.visible is not None
    bias = jnp.where(scoring.mask.visible, 0, -1e30)[:, None, None]
    if scoring.bias is not None:
        bias += scoring.bias.reshape(-1, kv_heads, heads // kv_heads, queries, keys)
    query = query.swapaxes(1, 2).reshape(batch, kv_heads, -1, query.shape[3])
    scores = product("bhqd,bhdk->bhqk", query, key.transpose(0, 2, 3, 1), scoring.compute)
    bias = jnp.broadcast_to(bias, (batch, bias.shape[1], heads // kv_heads, queries, keys))
    scores = soft_cap(scores * scoring.scale, scoring.cap)
    scores += bias.reshape(batch, -1, *scores.shape[2:])
    powers = jnp.exp(scores - scores.max(axis=3, keepdims=True))
    output = product("bhqk,bhkd->bhqd", powers, value.swapaxes(1, 2), scoring.compute)
    output /= powers.sum(axis=3, keepdims=True)
    return output.reshape(batch, heads, queries, -1).swapaxes(1, 2)


def blockwise(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    """A block of queries at a time, recomputed for the gradient, so memory is linear in length."""
    mask, queries = scoring.mask, query.shape[1]
    blocks = math.ceil(queries / BLOCK)

    def rows(x: Array, index: Array, axis: int = 1) -> Array:
        return jax.lax.dynamic_slice_in_dim(pad_to_blocks(x, axis), index * BLOCK, BLOCK, axis)

    def block(keys: int, index: Array) -> Heads:
        query_ids, key_ids = mask.query_segments, mask.key_segments
        part = dataclasses.replace(
            scoring,
            mask=dataclasses.replace(
                mask,
                query_segments=None if query_ids is None else rows(query_ids, index),
                key_segments=None if key_ids is None else key_ids[:, :keys],
                offset=index * BLOCK,
            ),
            bias=None if scoring.bias is None else rows(scoring.bias, index, 2)[..., :keys],
            dropout_key=None if scoring.dropout_key is None else fold(scoring.dropout_key, index),
        )
        return dense(rows(query, index), key[:, :keys], value[:, :keys], part)[0]

    # Under a causal mask early queries need no late keys: four bands skip 3/8 of the square.
    band = math.ceil(blocks / 4) if mask.causal else blocks
    outputs = []
    for first in range(0, blocks, band):
        last = min(first + band, blocks)
        keys = last * BLOCK if mask.causal else key.shape[1]
        recomputed = jax.checkpoint(functools.partial(block, keys), prevent_cse=False)
        outputs.append(jax.lax.map(recomputed, jnp.arange(first, last)))
    output = jnp.concatenate(outputs).swapaxes(0, 1)
    return output.reshape(len(query), -1, *output.shape[3:])[:, :queries]


def pad_to_blocks(x: Array, axis: int = 1) -> Array:
    return jnp.pad(x, [(0, -n % BLOCK if i == axis else 0) for i, n in enumerate(x.shape)])
