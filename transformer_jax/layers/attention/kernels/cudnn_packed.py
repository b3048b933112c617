"""cuDNN's attention for rows of documents with known lengths, on Hopper GPUs and later.

It computes each document by itself, so short documents cost less than one long one. JAX offers it
only through a private function, which is why it is one kernel among others with a self-test.
"""

import jax
import jax.numpy as jnp

from transformer_jax.layers.attention.kernels import fused
from transformer_jax.layers.attention.kernels.portable import Heads, Scoring
from transformer_jax.layers.attention.masks import Mask

MAX_DOCUMENTS = 32
TOKENS_A_DOCUMENT = 64
"""cuDNN takes time and memory for each document that a row may have, even an empty one. With more
of them than this many tokens make, or than MAX_DOCUMENTS, the other cuDNN kernel is faster."""


def obstacle(query: jax.ShapeDtypeStruct | Heads, keys: int, scoring: Scoring) -> str | None:
    compute, lengths, head_dim = scoring.compute, scoring.mask.segment_lengths, query.shape[-1]
    if lengths is None or lengths.shape[1] > min(MAX_DOCUMENTS, keys // TOKENS_A_DOCUMENT):
        return "it needs a few documents of known lengths in each row"
    if compute.device.compute_capability < 9 or compute.dtype == jnp.float32:
        return "it needs 16-bit numbers, on an NVIDIA GPU of the Hopper generation or later"
    if head_dim % 8 or head_dim > 256 or not scoring.mask.causal:
        return "it needs a causal mask, and a head size that is a multiple of 8 and at most 256"
    return None


def attend(query: Heads, key: Heads, value: Heads, scoring: Scoring) -> Heads:
    """A row's padding is one more document, since cuDNN would leave its memory unwritten."""
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def kernel(query: Heads, key: Heads, value: Heads, mask: Mask) -> Heads:
        assert mask.segment_lengths is not None
        padding = query.shape[1] - mask.segment_lengths.sum(axis=1, keepdims=True)
        lengths = jnp.hstack([mask.segment_lengths, padding]).astype(jnp.int32)
        starts = jnp.where(lengths > 0, jnp.cumsum(lengths, axis=1) - lengths, -1)
        offsets = jnp.pad(starts, ((0, 0), (0, 1)), constant_values=-1)
        lengths = jnp.where(lengths > 0, lengths, -1)
        return cudnn.dot_product_attention(  # type: ignore[no-any-return]
            query,
            key,
            value,
            q_seqlen=lengths,
            kv_seqlen=lengths,
            q_offsets=offsets,
            kv_offsets=offsets,
            scale=scoring.scale,
            mask_type=cudnn.MaskType.PADDING_CAUSAL,
            sliding_window_length=mask.window,
        )

    return fused.on_each_device(kernel, query, key, value, scoring)
