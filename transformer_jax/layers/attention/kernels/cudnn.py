"""NVIDIA's fused attention. On a CPU, the reference stands in for cuDNN itself.

cuDNN knows no segment ids. So each query and key gets a few further features that spell its id,
and whose product is exactly 0 for equal ids and hugely negative for others. No mask is built.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from transformer_jax.layers.attention.kernels import fused
from transformer_jax.layers.attention.kernels.portable import Heads, Scoring, dense
from transformer_jax.layers.attention.masks import Mask

SHORT = 64
"""Up to this length the scores are no larger than the heads, and a fused kernel saves nothing."""
FEATURE = 1024.0
"""The size of a feature that spells a segment id. Its square is taken from a blocked score."""


def obstacle(query: jax.ShapeDtypeStruct | Heads, keys: int, scoring: Scoring) -> str | None:
    compute, mask, head_dim = scoring.compute, scoring.mask, query.shape[-1]
    rehearsed = compute.backend == "cpu" and compute.arithmetic == "gpu"
    capability = 9.0 if rehearsed else compute.device.compute_capability
    if capability < 8:
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    if compute.dtype == jnp.float32:
        return "it has no float32"
    most = (256 if capability >= 9 else 128) - (0 if mask.key_segments is None else _width(keys))
    if head_dim % 8 or head_dim > most:
        return f"the head size, {head_dim}, must be a multiple of 8 and at most {most}"
    if mask.window is not None and not mask.causal:
        return "its windows are causal"
    if compute.attention == "auto" and not rehearsed and max(query.shape[1], keys) <= SHORT:
        return f"these sequences have at most {SHORT} tokens"
    return None


def attend(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    compute = scoring.compute

    def kernel(query: Heads, key: Heads, value: Heads, mask: Mask) -> Heads:
        head_dim = query.shape[-1]
        if mask.key_segments is not None:
            query_codes, key_codes = _codes(*fused.segment_ids(mask, query, key))
            query = _extended(query, FEATURE * query_codes)
            key = _extended(key, -FEATURE * ~key_codes)
            if compute.device.compute_capability < 9:  # It has one size for all three.
                value = _extended(value, jnp.zeros_like(key_codes))
        if compute.backend == "gpu":
            output = _cudnn(query, key, value, scoring.scale, mask)
        else:
            unmasked = Scoring(
                scoring.scale, Mask(mask.causal, window=mask.window), compute=compute
            )
            output = dense(query, key, value, unmasked)[0].astype(compute.dtype)
        return fused.without_keyless(output[..., :head_dim], mask)

    return fused.on_each_device(kernel, query, key, value, scoring)


def _cudnn(query: Heads, key: Heads, value: Heads, scale: float, mask: Mask) -> Heads:
    """JAX's public function calls this one, but only for values as wide as the keys."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    mask_type = cudnn.MaskType.CAUSAL if mask.causal else cudnn.MaskType.NO_MASK
    return cudnn.dot_product_attention(  # type: ignore[no-any-return]
        query, key, value, scale=scale, mask_type=mask_type, sliding_window_length=mask.window
    )


def _width(keys: int) -> int:
    """The features that give each of a row's keys a code of its own, and leave one code spare."""
    return next(width for width in (8, 16, 24) if math.comb(width, width // 2) > keys)


def _codes(
    query_ids: Int[Array, "batch queries"], key_ids: Int[Array, "batch keys"]
) -> tuple[Bool[Array, "batch queries width"], Bool[Array, "batch keys width"]]:
    """A code for each id. Half of its bits are set, so each code has a bit that any other lacks."""
    table, known = jnp.asarray(_code_table(key_ids.shape[1])), jnp.sort(key_ids, axis=1)
    rank = jax.vmap(functools.partial(jnp.searchsorted, method="scan_unrolled"))
    return table[rank(known, query_ids)], table[rank(known, key_ids)]


@functools.cache
def _code_table(keys: int) -> Bool[np.ndarray, "codes width"]:
    width = _width(keys)
    bits = list(itertools.islice(itertools.combinations(range(width), width // 2), keys + 1))
    return np.asarray(np.eye(width, dtype=bool)[bits].any(axis=1))


def _extended(heads: Heads, features: Array) -> Heads:
    shape = (*heads.shape[:3], features.shape[-1])
    return jnp.concatenate(
        [heads, jnp.broadcast_to(features[:, :, None], shape).astype(heads.dtype)], axis=-1
    )
