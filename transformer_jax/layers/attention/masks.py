"""Masks as descriptions, which become a dense square only where a kernel needs one.

Segment ids say both what is padding and what belongs together: 0 is padding, and tokens attend
only to tokens with their own id. An ordinary padding mask of ones and zeros is such an array.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mask:
    """What a query may read: no later key if `causal`, and only keys of its segment, never 0.

    Attributes:
        causal: Whether later keys are blocked.
        query_segments: Each query's segment id.
        key_segments: Each key's segment id.

    Example:
        y = attention(x, mask=tj.Mask(causal=True, window=2))
    """

    causal: bool = dataclasses.field(default=False, metadata={"static": True})
    query_segments: Int[Array, "batch queries"] | None = None
    key_segments: Int[Array, "batch keys"] | None = None
    offset: Int[Array, ""] | None = None
    """The first query's position among the keys, where it is not the first."""
    window: int | None = dataclasses.field(default=None, metadata={"static": True})
    """A query reads only the keys that are fewer than this many positions away."""
    segment_lengths: Int[Array, "batch documents"] | None = None
    """The lengths of segments that follow each other from the row's start, and then zeros. It says
    nothing beyond the ids, but lets a kernel skip the scores between documents."""
    visible: Bool[Array, "batch #queries keys"] | None = None
    """The whole mask as an array, for the few queries that read a cache."""

    def distances(self, queries: int, keys: int) -> Int[Array, "queries keys"]:
        """How far each key is ahead of each query."""
        first = 0 if self.offset is None else self.offset
        return jnp.arange(keys) - (first + jnp.arange(queries))[:, None]

    def dense(self, queries: int, keys: int) -> Bool[Array, "#batch queries keys"] | None:
        """True where a query may attend to a key. None if nothing is blocked."""
        if self.visible is not None:
            return jnp.broadcast_to(self.visible, (len(self.visible), queries, keys))
        allowed = None
        if self.causal:
            allowed = self.distances(queries, keys)[None] <= 0
        if self.window is not None:
            near = jnp.abs(self.distances(queries, keys))[None] < self.window
            allowed = near if allowed is None else allowed & near
        if self.key_segments is not None:
            key_ids = self.key_segments[:, None, :]
            visible = jnp.broadcast_to(key_ids != 0, (len(key_ids), queries, keys))
            if self.query_segments is not None:
                visible &= self.query_segments[:, :, None] == key_ids
            allowed = visible if allowed is None else allowed & visible
        return allowed


def causal_mask() -> Mask:
    """Each token sees itself and those before it.

    Example:
        y = attention(x, mask=tj.causal_mask())
    """
    return Mask(causal=True)


def padding_mask(real: Int[Array, "batch keys"], *, causal: bool = False) -> Mask:
    """No token sees a key where `real` is 0.

    Example:
        y = attention(x, mask=tj.padding_mask(jnp.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]])))
    """
    return Mask(causal, key_segments=real)


def segment_mask(segments: Int[Array, "batch length"] | None, *, causal: bool = False) -> Mask:
    """Examples packed into one row do not see each other.

    Example:
        y = attention(x, mask=tj.segment_mask(jnp.array([[1, 1, 2, 2, 0], [1, 1, 1, 1, 1]])))
    """
    return Mask(causal, segments, segments)
