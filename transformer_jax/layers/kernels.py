"""Four ways to compute the same attention, and the choice among them.

Each takes queries [batch, queries, heads, depth], and keys and values [batch, keys, groups, depth].
Head h uses the keys and values of group h // (heads / groups).
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax import hardware, sharding
from transformer_jax.errors import UserError
from transformer_jax.hardware import DEFAULT, Compute
from transformer_jax.layers.dot_product import scaled_dot_product_attention
from transformer_jax.layers.dropout import Key, fold
from transformer_jax.layers.masks import Mask

log = logging.getLogger(__name__)

Heads = Float[Array, "batch length heads depth"]
BLOCK = 128
"""Queries in a block of the blockwise kernel, and the multiple of lengths that splash needs."""
DENSE_LIMIT = 512
"""Up to this many queries, the whole square of scores is small, and faster than blocks."""
FUSED = {"gpu": "cudnn", "tpu": "splash"}


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Everything about an attention call other than its queries, keys and values."""

    scale: float
    mask: Mask = dataclasses.field(default_factory=Mask)
    bias: Float[Array, "#batch heads queries keys"] | None = None
    dropout_rate: float = 0.0
    dropout_key: Key = None
    compute: Compute = DEFAULT


def attend(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    """Attention by the best kernel that can compute it."""
    if query.shape[1] == 1 or scoring.mask.offset is not None:  # a step of decoding
        return dense(query, key, value, scoring)[0]
    name, reason = choose(query.shape, key.shape[1], scoring)
    _announce(name, reason)
    if name == "dense":
        return dense(query, key, value, scoring)[0]
    return {"blockwise": blockwise, "cudnn": cudnn, "splash": splash}[name](
        query, key, value, scoring
    )


@functools.cache
def _announce(name: str, reason: str) -> None:
    log.info("Attention kernel: %s%s.", name, f" ({reason})" if reason else "")


def choose(query_shape: tuple[int, ...], keys: int, scoring: Scoring) -> tuple[str, str]:
    """A kernel's name and, where it is not the platform's fused one, the reason."""
    compute, queries = scoring.compute, query_shape[1]
    if compute.attention != "auto":
        if obstacle := _obstacle(compute.attention, query_shape, keys, scoring):
            raise UserError(
                f"compute.attention={compute.attention} cannot be used: {obstacle}. "
                "Change that, or set compute.attention=auto."
            )
        return compute.attention, "set by compute.attention"
    portable = "dense" if queries <= DENSE_LIMIT else "blockwise"
    if (fused := FUSED.get(compute.platform)) is None:
        return portable, "a CPU has no fused kernel"
    obstacle = _obstacle(fused, query_shape, keys, scoring)
    if not obstacle and fused == "splash" and min(queries, keys) < BLOCK:
        obstacle = f"it would pad these sequences to {BLOCK} tokens"
    return (portable, f"not {fused}: {obstacle}") if obstacle else (fused, "")


def _obstacle(name: str, query_shape: tuple[int, ...], keys: int, scoring: Scoring) -> str | None:
    if name in ("dense", "blockwise"):
        return None
    compute, (_, queries, _, depth) = scoring.compute, query_shape
    if scoring.dropout_rate and scoring.dropout_key is not None:
        return "it has no dropout on attention weights (model.attention_dropout)"
    if scoring.bias is not None:
        return "this model adds a bias to its scores"
    if name == "splash":
        if compute.platform == "gpu":
            return "it needs a TPU"
        return "it has no float16" if compute.dtype == jnp.float16 else None
    if compute.platform != "gpu" or (not compute.target and hardware.gpu_generation() < 8):
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    if compute.dtype == jnp.float32:
        return "it has no float32"
    if depth % 8 or depth > 128:
        return f"the head size, {depth}, must be a multiple of 8 and at most 128"
    if scoring.mask.key_segments is not None and (queries % 2 or keys % 2):
        return "with padding or packing, it needs even lengths"
    return None


def dense(
    query: Heads, key: Heads, value: Heads, scoring: Scoring
) -> tuple[Heads, Float[Array, "batch heads queries keys"]]:
    """All scores at once. The only kernel that can return its weights."""
    batch, queries, heads, _ = query.shape
    keys, groups = key.shape[1:3]
    # The heads of a group become further queries, so keys and values are never repeated.
    folded = (groups, heads // groups * queries)
    allowed = scoring.mask.dense(queries, keys)
    output, weights = scaled_dot_product_attention(
        query.swapaxes(1, 2).reshape(batch, *folded, -1),
        key.swapaxes(1, 2),
        value.swapaxes(1, 2),
        None if allowed is None else jnp.tile(allowed, (1, heads // groups, 1))[:, None],
        bias=None if scoring.bias is None else scoring.bias.reshape(-1, *folded, keys),
        scale=scoring.scale,
        dropout_rate=scoring.dropout_rate,
        dropout_key=scoring.dropout_key,
        compute=scoring.compute,
    )
    output = output.reshape(batch, heads, queries, -1).swapaxes(1, 2)
    return output, weights.reshape(batch, heads, queries, keys)


def blockwise(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    """A block of queries at a time, recomputed for the gradient, so memory is linear in length."""
    mask, queries = scoring.mask, query.shape[1]
    blocks = math.ceil(queries / BLOCK)

    def rows(x: Array, index: Array, axis: int = 1) -> Array:
        return jax.lax.dynamic_slice_in_dim(_pad(x, axis), index * BLOCK, BLOCK, axis)

    def block(keys: int, index: Array) -> Heads:
        part = dataclasses.replace(
            scoring,
            mask=Mask(
                mask.causal,
                None if mask.query_segments is None else rows(mask.query_segments, index),
                None if mask.key_segments is None else mask.key_segments[:, :keys],
                index * BLOCK,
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


def cudnn(
    query: Heads, key: Heads, value: Heads, scoring: Scoring, implementation: Any = "cudnn"
) -> Heads:
    """NVIDIA's fused kernel. It knows no segment ids, so those become a dense mask."""

    def kernel(query: Heads, key: Heads, value: Heads, mask: Mask) -> Heads:
        allowed = dataclasses.replace(mask, causal=False).dense(query.shape[1], key.shape[1])
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            mask=None if allowed is None else (allowed | _blind(mask, query)[..., None])[:, None],
            scale=scoring.scale,
            is_causal=mask.causal,
            implementation=implementation,
        )

    return _on_each_device(kernel, query, key, value, scoring)


def splash(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    """Pallas's fused kernel for TPUs. On a CPU it runs in Pallas's interpreter."""
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    def kernel(query: Heads, key: Heads, value: Heads, mask: Mask) -> Heads:
        queries = query.shape[1]
        segments = None
        if mask.key_segments is not None or key.shape[1] % BLOCK:
            segments = pallas.SegmentIds(*map(_pad, _both_segments(mask, query, key)))
        query, key, value = (_pad(x).swapaxes(1, 2) for x in (query, key, value))
        shape = query.shape[2], key.shape[2]
        pattern = (pallas.CausalMask if mask.causal else pallas.FullMask)(shape)
        q, k = (math.gcd(length, 4 * BLOCK) for length in shape)
        run = pallas.make_splash_mha_single_device(
            pallas.MultiHeadMask([pattern] * query.shape[1]),
            block_sizes=pallas.BlockSizes(q, k, k, q, k, k, q, k),
            interpret=scoring.compute.platform != "tpu",
        )
        return jax.vmap(run)(query, key, value, segments).swapaxes(1, 2)[:, :queries]

    return _on_each_device(kernel, query * scoring.scale, key, value, scoring)


def _on_each_device(
    kernel: Callable[..., Heads], query: Heads, key: Heads, value: Heads, scoring: Scoring
) -> Heads:
    """Runs a fused kernel, which XLA cannot split, on each device's own examples and heads."""
    mask, dtype = scoring.mask, scoring.compute.dtype
    if (mesh := sharding.active_mesh()) is not None:
        heads = sharding.partition(mesh, key.shape, ("batch", None, "heads", None))
        rows = jax.sharding.PartitionSpec(heads[0])
        kernel = jax.shard_map(
            kernel,
            mesh=mesh,
            in_specs=(heads, heads, heads, rows),
            out_specs=heads,
            check_vma=False,
        )
    output = kernel(query.astype(dtype), key.astype(dtype), value.astype(dtype), mask)
    if mask.key_segments is None:
        return output
    return jnp.where(_blind(mask, query)[..., None, None], 0, output)


def _blind(mask: Mask, query: Heads) -> Array:
    """The queries that have no key to attend to, [batch, queries]."""
    assert mask.key_segments is not None
    if mask.query_segments is not None:
        return mask.query_segments == 0
    seen = jnp.cumsum(mask.key_segments != 0, axis=1)
    return jnp.broadcast_to(seen if mask.causal else seen[:, -1:], query.shape[:2]) == 0


def _both_segments(mask: Mask, query: Heads, key: Heads) -> tuple[Array, Array]:
    keys = jnp.ones(key.shape[:2]) if mask.key_segments is None else mask.key_segments
    if mask.query_segments is None:
        return jnp.ones(query.shape[:2], jnp.int32), (keys != 0).astype(jnp.int32)
    return mask.query_segments.astype(jnp.int32), keys.astype(jnp.int32)


def _pad(x: Array, axis: int = 1) -> Array:
    """Zeros up to a whole number of blocks."""
    return jnp.pad(x, [(0, -n % BLOCK if i == axis else 0) for i, n in enumerate(x.shape)])
