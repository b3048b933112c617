"""What attention must know of the tokens' positions. A stack gives it to each layer."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.layers.attention.kernels.portable import ByDistance
from transformer_jax.layers.attention.kv_cache import NewTokens
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.positions import RoPE, or_one_segment, positions_in


class TokenPositions(NamedTuple):
    positions: Int[Array, "batch length"]
    """Each token's position in its own document."""
    starts: Int[Array, "batch length"]
    """Where in the row that document starts, which tells packed ones apart. -1 at padding."""


class Layout(NamedTuple):
    mask: Mask = Mask()
    rope: RoPE | None = None
    bias: Float[Array, "#batch heads queries keys"] | None = None
    by_distance: ByDistance | None = None
    position_vectors: Float[Array, "#batch length width"] | None = None
    """Added to what becomes a query or a key, and not a value, as in DETR."""
    new_tokens: NewTokens | None = None
    """Set while a cache is extended."""
    stack_input: Float[Array, "batch length width"] | None = None
    """What the first block read, for the blocks that have a skip from it."""
    token_values: Float[Array, "batch length kv_width"] | None = None
    """This layer's value embedding of each token."""

    @classmethod
    def of(
        cls, mask: Mask | Array | None, rope: RoPE | None = None, bias: Array | None = None
    ) -> Self:
        """The mask may be an array that broadcasts to [batch, heads, queries, keys], with 0 to
        block. It then becomes a bias, since it is a dense square already.
        """
        if mask is None or isinstance(mask, Mask):
            return cls(mask or Mask(), rope, bias)
        return cls(Mask(), rope, jnp.where(mask != 0, 0.0 if bias is None else bias, -jnp.inf))

    @property
    def real(self) -> Bool[Array, "batch length"] | None:
        """False at padding, if there can be any."""
        if self.new_tokens is not None:
            return self.new_tokens.real
        return None if self.mask.key_segments is None else self.mask.key_segments != 0

    def with_positions(self, x: Array) -> Array:
        return x if self.position_vectors is None else x + self.position_vectors

    def token_positions(self, batch: int, length: int) -> TokenPositions:
        segment_ids = self.mask.key_segments
        segment_ids = or_one_segment(segment_ids, (batch, length))
        positions = positions_in(segment_ids)
        starts = jnp.where(segment_ids != 0, jnp.arange(length) - positions, -1)
        return TokenPositions(positions, starts)
