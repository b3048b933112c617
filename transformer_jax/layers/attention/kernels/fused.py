"""What the fused kernels share. XLA cannot split them, so each device runs its own."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer_jax import sharding
from transformer_jax.layers.attention.kernels.portable import Heads, Scoring
from transformer_jax.layers.attention.masks import Mask

LocalKernel = Callable[[Heads, Heads, Heads, Mask], Heads]


def on_each_device(
    kernel: LocalKernel, query: Heads, key: Heads, value: Heads, scoring: Scoring
) -> Heads:
    """Runs a kernel on each device's own examples and heads."""
    dtype = scoring.compute.dtype
    if (mesh := sharding.active_mesh()) is not None:
        heads = sharding.partition(mesh, key.shape, ("batch", None, "attending", None))
        rows = jax.sharding.PartitionSpec(heads[0])
        kernel = jax.shard_map(
            kernel,
            mesh=mesh,
            in_specs=(heads, heads, heads, rows),
            out_specs=heads,
            check_vma=False,
        )
    return kernel(query.astype(dtype), key.astype(dtype), value.astype(dtype), scoring.mask)


def without_keyless(output: Heads, mask: Mask) -> Heads:
    """Zeros for the queries that have no key to attend to, as the reference gives."""
    if mask.key_segments is None:
        return output
    return jnp.where(_keyless(mask, output.shape[1])[..., None, None], 0, output)


def _keyless(mask: Mask, queries: int) -> Bool[Array, "batch #queries"]:
    assert mask.key_segments is not None
    if mask.query_segments is not None:
        known = jax.vmap(functools.partial(jnp.isin, method="binary_search"))
        return (mask.query_segments == 0) | ~known(mask.query_segments, mask.key_segments)
    seen = jnp.cumsum(mask.key_segments != 0, axis=1)
    return (seen if mask.causal else seen[:, -1:]) == 0


def segment_ids(
    mask: Mask, query: Heads, key: Heads
) -> tuple[Int[Array, "batch queries"], Int[Array, "batch keys"]]:
    """Ids for both sides, such that a query reads the keys whose id equals its own."""
    keys = jnp.ones(key.shape[:2]) if mask.key_segments is None else mask.key_segments
    if mask.query_segments is None:
        return jnp.ones(query.shape[:2], jnp.int32), (keys != 0).astype(jnp.int32)
    return mask.query_segments.astype(jnp.int32), keys.astype(jnp.int32)
