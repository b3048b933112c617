"""The one block. Encoders, decoders and language models differ only in its parts."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kv_cache import KeysValues, LayerCache
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.multi_head import MultiHeadAttention, Vectors
from transformer_jax.layers.auxiliary import AuxiliaryLosses
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.experts.balancing import ROUTING
from transformer_jax.layers.experts.mixture import MixtureOfExperts
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.linear import in_float32, weight
from transformer_jax.layers.norms import RMSNorm
from transformer_jax.sharding import constrain
from transformer_jax.utils.flax import nnx

OutputPositions = Int[Array, "batch chosen"] | None
"""The only positions of each row whose output is needed. None stands for all."""


def gather_positions(x: Vectors, positions: OutputPositions) -> Vectors:
    return x if positions is None else jnp.take_along_axis(x, positions[..., None], axis=1)


class Mixer(Protocol):
    """The part of a block that moves information between tokens."""

    def mix(
        self, x: Vectors, layout: Layout, kv_cache: LayerCache | None, dropout_key: Key
    ) -> tuple[Vectors, LayerCache | None]:
        """The mixed tokens, and the cache with them in it, if there is one."""


class BlockOutput(NamedTuple):
    hidden: Vectors
    kv_cache: LayerCache | None
    auxiliary_losses: AuxiliaryLosses


class Block(nnx.Module):
    """A mixer, cross-attention if there is any, and a feed-forward layer, each on a residual.

    Args:
        mixer: The part that moves information between tokens, such as a `MultiHeadAttention`.
        feed_forward: It returns its output, or that and a dict of auxiliary losses.
        norm: A function that makes a new norm.
        cross_attention: Attention to an encoder's output.
        pre_norm: Each norm comes before its part. Otherwise it comes after the residual sum.
        output_norms: A further norm on each part's output, before that sum.
        residual: Whether a part's output is added to its input, or replaces it.
        residual_multiplier: A factor on each part's output.
        dropout: The share of each part's output that is dropped.
        embedding_skip: In a stack, the block starts from a learned mix with the stack's input.
        remat_feed_forward: The gradient computes the feed-forward layer again, to save memory.

    Example:
        block = tj.Block(attention, tj.FeedForward(32, 128, rngs=rngs), norm=lambda: tj.RMSNorm(32))
        y = block(x, mask=tj.causal_mask())  # [2, 5, 32]
    """

    def __init__(
        self,
        mixer: Mixer,
        feed_forward: FeedForward | MixtureOfExperts,
        *,
        norm: Callable[[], RMSNorm],
        cross_attention: MultiHeadAttention | None = None,
        pre_norm: bool = True,
        output_norms: bool = False,
        residual: bool = True,
        residual_multiplier: float = 1.0,
        dropout: float = 0.0,
        embedding_skip: bool = False,
        remat_feed_forward: bool = False,
    ) -> None:
        self.skip = weight(jnp.array([1.0, 0.0]), (None,)) if embedding_skip else None
        self.mixer, self.mixer_norm = mixer, norm()
        self.cross_attention = cross_attention
        self.cross_attention_norm = None if cross_attention is None else norm()
        self.feed_forward, self.feed_forward_norm = feed_forward, norm()
        self.mixer_output_norm = norm() if output_norms else None
        crosses = cross_attention is not None
        self.cross_attention_output_norm = norm() if output_norms and crosses else None
        self.feed_forward_output_norm = norm() if output_norms else None
        self.pre_norm, self.residual = pre_norm, residual
        self.residual_multiplier = residual_multiplier
        self.dropout, self.remat_feed_forward = dropout, remat_feed_forward

    def run(
        self,
        x: Vectors,
        layout: Layout,
        source: tuple[KeysValues, Mask] | None = None,
        kv_cache: LayerCache | None = None,
        dropout_key: Key = None,
        output_positions: OutputPositions = None,
    ) -> BlockOutput:
        """`source` is an encoder's output after `project_source`, and the mask over it."""
        keys = split(dropout_key, 5)
        if self.skip is not None and layout.stack_input is not None:
            mixed = x, layout.stack_input, self.skip[...]
            x = in_float32(lambda own, first, shares: shares[0] * own + shares[1] * first, *mixed)

        y, kv_cache = self.mixer.mix(self._enter(x, self.mixer_norm), layout, kv_cache, keys[0])
        x = self._leave(x, y, self.mixer_norm, self.mixer_output_norm, keys[1])

        if self.cross_attention is not None and self.cross_attention_norm is not None:
            assert source is not None, "a block with cross-attention needs an encoder's output"
            across = Layout(source[1], position_vectors=layout.position_vectors)
            y = self._enter(x, self.cross_attention_norm)
            y, _ = self.cross_attention.mix(y, across, None, keys[2], source[0])
            x = self._leave(
                x, y, self.cross_attention_norm, self.cross_attention_output_norm, keys[3]
            )

        x, real = gather_positions(x, output_positions), layout.real
        if real is not None and output_positions is not None:
            real = jnp.take_along_axis(real, output_positions, axis=1)
        feed = jax.checkpoint(self._feed) if self.remat_feed_forward else self._feed
        y, losses = feed(x, real)
        x = self._leave(x, y, self.feed_forward_norm, self.feed_forward_output_norm, keys[4])
        return BlockOutput(x, kv_cache, losses)

    def __call__(
        self,
        x: Vectors,
        encoded: Vectors | None = None,
        *,
        mask: Mask | None = None,
        cross_mask: Mask | None = None,
        dropout_key: Key = None,
    ) -> Vectors:
        """Returns the residual stream after the block.

        Args:
            cross_mask: A `Mask` over the encoder's output.
        """
        source = None if encoded is None else (self.project_source(encoded), cross_mask or Mask())
        return self.run(x, Layout.of(mask), source, dropout_key=dropout_key).hidden

    def project_source(self, encoded: Vectors, positions: Vectors | None = None) -> KeysValues:
        assert self.cross_attention is not None, "this block has no cross-attention"
        keys = encoded if positions is None else encoded + positions
        return self.cross_attention.project(keys, encoded)

    def _feed(
        self, x: Vectors, real: Bool[Array, "batch length"] | None
    ) -> tuple[Vectors, AuxiliaryLosses]:
        x = self._enter(x, self.feed_forward_norm)
        if isinstance(self.feed_forward, MixtureOfExperts):
            y, routing = self.feed_forward(x, real)
            return y, {ROUTING: routing}
        output = self.feed_forward(x)
        return output if isinstance(output, tuple) else (output, {})

    def _enter(self, x: Vectors, norm: RMSNorm) -> Vectors:
        return norm(x) if self.pre_norm else x

    def _leave(
        self, x: Vectors, y: Vectors, norm: RMSNorm, output_norm: RMSNorm | None, key: Key
    ) -> Vectors:
        y = dropout(y if output_norm is None else output_norm(y), self.dropout, key)
        if self.residual_multiplier != 1:
            y = in_float32(lambda y: y * self.residual_multiplier, y)
        x = constrain(x + y if self.residual else y.astype(x.dtype), "batch", "length")
        return x if self.pre_norm else norm(x)
