"""What attention must know of where the tokens stand. All layers of a stack share it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.layers.attention.kernels.portable import ByDistance
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.positions import RoPE, positions_in


class Places(NamedTuple):
    positions: Int[Array, "batch length"]
    """Each token's place in its own text."""
    starts: Int[Array, "batch length"]
    """Where in the row that text starts, which tells packed texts apart. -1 at padding."""


class Layout(NamedTuple):
    mask: Mask = Mask()
    rotary: RoPE | None = None
    bias: Float[Array, "#batch heads queries keys"] | None = None
    by_distance: ByDistance | None = None
    added: Float[Array, "#batch length width"] | None = None
    """Positions that are added to what becomes a query or a key, and not a value, as in DETR."""
    room: int | None = None
    """In a prefill, the number of tokens that may follow."""
    position: Int[Array, "batch"] | None = None
    """In a step of decoding, the new token's place in its text."""

    @classmethod
    def of(
        cls, mask: Mask | Array | None, rotary: RoPE | None = None, bias: Array | None = None
    ) -> "Layout":
        """The mask may be an array that broadcasts to [batch, heads, queries, keys], with 0 to
        block. It is then a bias, since only a description can be kept from becoming a square.
        """
        if mask is None or isinstance(mask, Mask):
            return cls(mask or Mask(), rotary, bias)
        return cls(Mask(), rotary, jnp.where(mask != 0, 0.0 if bias is None else bias, -jnp.inf))

    def placed(self, x: Array) -> Array:
        return x if self.added is None else x + self.added

    def places(self, batch: int, length: int) -> Places:
        segments = self.mask.key_segments
        segments = jnp.ones((batch, length), jnp.int32) if segments is None else segments
        positions = positions_in(segments)
        return Places(positions, jnp.where(segments != 0, jnp.arange(length) - positions, -1))
