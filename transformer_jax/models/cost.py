"""The arithmetic and the activation memory of a training step, by formula."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from transformer_jax.hardware.compute import Compute
from transformer_jax.layers.attention import kernels
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.experts.dispatch import HEADROOM
from transformer_jax.layers.recurrent import GATES
from transformer_jax.models.config import ModelConfig


class Pass(NamedTuple):
    """One row's pass through one stack."""

    layers: int
    length: int
    source: int = 0
    """The length that cross-attention reads."""


@dataclasses.dataclass(frozen=True)
class Work:
    """What a model does for each row of a batch. The last pass ends in the output layer."""

    config: ModelConfig
    outputs: int
    passes: tuple[Pass, ...]
    stem: int = 0
    """The FLOPs before the first stack."""
    documents: int = 0
    """The most documents in a row, if the batch gives their lengths."""

    @property
    def tokens(self) -> int:
        return self.passes[-1].length

    def flops(self) -> int:
        """6 for each use of a matrix entry, and 12 heads head_dim for each pair of query and key.

        This is the formula of the PaLM paper: it counts no recomputation, and no saving by a mask.
        Of a mixture, a token uses the router and its active experts.
        """
        c = self.config
        queries, keys = (
            2 * c.width * c.heads * c.head_dim,
            2 * c.width * c.num_kv_heads * c.head_dim,
        )
        feed_forward = (3 if c.gated else 2) * c.width * c.feed_forward_width
        if c.experts:
            feed_forward = c.active_experts * feed_forward + c.experts * c.width
        total = self.stem + 6 * self.tokens * c.width * self.outputs
        for layers, length, source in self.passes:
            uses = length * (queries + keys + feed_forward)
            uses += length * queries + source * keys if source else 0
            read = sum(mechanism.span(length) + source for mechanism in c.mechanisms(layers))
            total += 6 * layers * uses + 12 * c.heads * c.head_dim * length * read
        return total

    def activation_bytes(self, compute: Compute, tensor: int) -> int:
        """An estimate of what the backward pass keeps, on one of `tensor` devices."""
        c = self.config
        size, residual = (
            jnp.dtype(dtype).itemsize
            for dtype in (compute.activation_dtype, compute.residual_dtype)
        )
        branch_input = (residual + size) * c.width  # before and after its norm
        branch_input += residual * c.width * (c.norm_place == "both")
        inside = size * (2 + c.gated) * c.feed_forward_width
        if c.experts:  # Each expert also keeps its own input and output.
            inside = int(HEADROOM * c.active_experts * (inside + (size + residual) * c.width))
        feed_forward = branch_input + inside // tensor + 4 * c.experts
        total = 0
        for layers, length, source in self.passes:
            kernel = self.attention_kernel(length, compute)[0]
            heads = size * (c.heads + c.num_kv_heads) * (2 * c.head_dim + 16 * (kernel == "cudnn"))
            heads += size * (c.heads + c.num_kv_heads) * c.head_dim * c.qk_norm
            scores = 4 * c.heads * (length + source) if kernel == "dense" else 0
            attention = (2 if source else 1) * (branch_input + heads // tensor) + scores // tensor
            attention += residual * c.width * c.embedding_skip
            total += length * size * c.value_embeddings * c.num_kv_heads * c.head_dim
            kept = {
                False: attention + feed_forward,
                "feed_forward": attention + residual * c.width,
                True: residual * c.width,
            }[compute.remat]
            total += length * (layers * kept + attention + feed_forward)
        return total + self.workspace_bytes(compute) // tensor

    def workspace_bytes(self, compute: Compute) -> int:
        """cuDNN sets a row of float32 gradients aside for each document that a row may have."""
        c = self.config
        if self.attention_kernel(self.tokens, compute)[0] != "cudnn_packed":
            return 0
        return (
            (self.documents + 1)
            * self.tokens
            * c.heads
            * c.head_dim
            * (8 if c.num_kv_heads < c.heads else 4)
        )

    def attention_kernel(self, length: int, compute: Compute) -> tuple[str, str]:
        """The kernel for packed rows of this length, and the reason if it is not a fused one."""
        c = self.config
        heads = jax.ShapeDtypeStruct((1, length, c.heads, c.head_dim), compute.dtype)
        segment_ids: Any = jax.ShapeDtypeStruct((1, length), jnp.int32)
        lengths: Any = jax.ShapeDtypeStruct((1, self.documents), jnp.int32)
        scoring = kernels.Scoring(
            1.0,
            Mask(
                True, segment_ids, segment_ids, segment_lengths=lengths if self.documents else None
            ),
            dropout_rate=c.attention_dropout if c.dropout else 0.0,
            dropout_key=segment_ids,
            compute=dataclasses.replace(compute, attention="auto", target=compute.device),
            by_distance=jnp.abs if c.positions in ("alibi", "relative") else None,
            cap=c.score_cap,
        )
        return kernels.choose(heads, heads, scoring)


class RecurrentWork(Work):
    """The cost of a recurrent encoder-decoder."""

    def flops(self) -> int:
        c, (encoder, decoder) = self.config, self.passes
        gates = GATES[c.recurrent or ""]
        matrices = encoder.length * encoder.layers * 1.5 * gates
        matrices += decoder.length * ((2 * decoder.layers + 1) * gates + 2)
        reading = 0 if c.alignment == "none" else 2 * decoder.source
        return int(6 * c.width * (matrices * c.width + decoder.length * (reading + self.outputs)))

    def activation_bytes(self, compute: Compute, tensor: int) -> int:
        """About a dozen vectors a cell, and for additive scores, one for each pair of tokens."""
        additive = self.config.alignment in ("bahdanau", "concat")
        vectors = sum(n * (12 * layers + additive * source) for layers, n, source in self.passes)
        return 4 * self.config.width * vectors
