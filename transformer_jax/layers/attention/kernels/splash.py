"""Pallas's fused attention for TPUs. On a CPU it runs in Pallas's interpreter."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from transformer_jax.layers.attention.kernels import fused
from transformer_jax.layers.attention.kernels.portable import BLOCK, Heads, Scoring, pad_to_blocks
from transformer_jax.layers.attention.masks import Mask


def obstacle(query: jax.ShapeDtypeStruct | Heads, keys: int, scoring: Scoring) -> str | None:
    compute = scoring.compute
    if compute.backend == "gpu":
        return "it needs a TPU"
    if compute.dtype == jnp.float16:
        return "it has no float16"
    if compute.dtype == jnp.float32 and compute.platform.narrow_activations:
        return "it would round float32 to bfloat16"
    if compute.attention == "auto" and min(query.shape[1], keys) < BLOCK:
        return f"it would pad these sequences to {BLOCK} tokens"
    return None


def attend(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    def kernel(query: Heads, key: Heads, value: Heads, mask: Mask) -> Heads:
        queries, segments = query.shape[1], None
        if mask.key_segments is not None or key.shape[1] % BLOCK:
            segments = pallas.SegmentIds(*map(pad_to_blocks, fused.segment_ids(mask, query, key)))
        query, key, value = (pad_to_blocks(x).swapaxes(1, 2) for x in (query, key, value))
        shape = query.shape[2], key.shape[2]
        pattern: Any
        if mask.window is None:
            pattern = (pallas.CausalMask if mask.causal else pallas.FullMask)(shape)
        else:
            reach = mask.window - 1
            pattern = pallas.LocalMask(shape, (reach, 0 if mask.causal else reach), offset=0)
        q, k = (math.gcd(length, 4 * BLOCK) for length in shape)
        run = pallas.make_splash_mha_single_device(
            pallas.MultiHeadMask([pattern] * query.shape[1]),
            block_sizes=pallas.BlockSizes(q, k, k, q, k, k, q, k),
            interpret=scoring.compute.backend != "tpu",
        )
        output = jax.vmap(run)(query, key, value, segments).swapaxes(1, 2)[:, :queries]
        return fused.without_keyless(output, mask)

    return fused.on_each_device(kernel, query * scoring.scale, key, value, scoring)
