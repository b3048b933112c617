"""The one block. Encoders, decoders and language models differ only in its parts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.mechanisms.full import KeysValues
from transformer_jax.layers.attention.multi_head import MultiHeadAttention, Vectors
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.norms import RMSNorm
from transformer_jax.sharding import constrain
from transformer_jax.utils.flax import nnx

Wanted = Int[Array, "batch places"] | None
"""The only places of each row whose output is needed. None stands for all."""


def gather_positions(x: Vectors, wanted: Wanted) -> Vectors:
    return x if wanted is None else jnp.take_along_axis(x, wanted[..., None], axis=1)


class Mixer(Protocol):
    """The part of a block that moves information between tokens."""

    def mix(self, x: Vectors, layout: Layout, past: Any, dropout_key: Key) -> tuple[Vectors, Any]:
        """The mixed tokens, and the state that a later call needs as its `past`."""


class Memory(NamedTuple):
    """An encoder's output, as one block's cross-attention reads it."""

    projected: KeysValues
    mask: Mask


class Block(nnx.Module):
    """A mixer, cross-attention if there is any, and a feed-forward layer, each on a residual."""

    def __init__(
        self,
        mixer: Mixer,
        feed_forward: FeedForward,
        *,
        norm: Callable[[], RMSNorm],
        cross_attention: MultiHeadAttention | None = None,
        pre_norm: bool = True,
        residual: bool = True,
        dropout: float = 0.0,
        remat_feed_forward: bool = False,
    ) -> None:
        self.mixer, self.mixer_norm = mixer, norm()
        self.cross_attention = cross_attention
        self.cross_attention_norm = None if cross_attention is None else norm()
        self.feed_forward, self.feed_forward_norm = feed_forward, norm()
        self.pre_norm, self.residual = pre_norm, residual
        self.dropout, self.remat_feed_forward = dropout, remat_feed_forward

    def run(
        self,
        x: Vectors,
        layout: Layout,
        memory: Memory | None = None,
        past: Any = None,
        dropout_key: Key = None,
        wanted: Wanted = None,
    ) -> tuple[Vectors, Any]:
        """The block's output and the mixer's state."""
        keys = split(dropout_key, 5)

        y, state = self.mixer.mix(self._enter(x, self.mixer_norm), layout, past, keys[0])
        x = self._leave(x, y, self.mixer_norm, keys[1])

        if self.cross_attention is not None and self.cross_attention_norm is not None:
            assert memory is not None, "a block with cross-attention needs an encoder's output"
            # The beams of one source are further queries of it, so its keys are never copied.
            sources = len(memory.projected.keys)
            y = layout.placed(self._enter(x, self.cross_attention_norm))
            y = y.reshape(sources, -1, x.shape[-1])
            y = self.cross_attention.read(y, memory.projected, Layout(memory.mask), keys[2])
            x = self._leave(x, y.reshape(x.shape), self.cross_attention_norm, keys[3])

        x = gather_positions(x, wanted)
        y = (jax.checkpoint(self._feed) if self.remat_feed_forward else self._feed)(x)
        return self._leave(x, y, self.feed_forward_norm, keys[4]), state

    def __call__(
        self,
        x: Vectors,
        encoded: Vectors | None = None,
        *,
        mask: Mask | None = None,
        cross_mask: Mask | None = None,
        dropout_key: Key = None,
    ) -> Vectors:
        memory = None if encoded is None else Memory(self.remember(encoded), cross_mask or Mask())
        return self.run(x, Layout.of(mask), memory, dropout_key=dropout_key)[0]

    def remember(self, encoded: Vectors, places: Vectors | None = None) -> KeysValues:
        assert self.cross_attention is not None, "this block has no cross-attention"
        return self.cross_attention.project(
            encoded if places is None else encoded + places, encoded
        )

    def _feed(self, x: Vectors) -> Vectors:
        return self.feed_forward(self._enter(x, self.feed_forward_norm))

    def _enter(self, x: Vectors, norm: RMSNorm) -> Vectors:
        return norm(x) if self.pre_norm else x

    def _leave(self, x: Vectors, y: Vectors, norm: RMSNorm, key: Key) -> Vectors:
        y = dropout(y, self.dropout, key)
        x = constrain(x + y if self.residual else y.astype(x.dtype), "batch")
        return x if self.pre_norm else norm(x)
