"""The keys and values of a sliding window, in a ring that new tokens overwrite.

After any global tokens, which stay, position p is at entry p modulo the ring's size. A ring is
larger than its window, so that a chunk of tokens can be written before any of them reads, and the
latest tokens can be taken back. A sequence that is no longer than that has an ordinary cache.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer_jax.layers.attention.kv_cache import NewTokens


class Ring(NamedTuple):
    window: int
    global_tokens: int
    entries: int
    """For each beam, with those of the global tokens."""

    @property
    def _size(self) -> int:
        return max(self.entries - self.global_tokens, 1)

    def destinations(self, new: NewTokens) -> Int[Array, "slots tokens"]:
        """As `new.destinations`, which are out of range for the tokens that must not be written."""
        first, end = self.global_tokens * new.beams, new.visible.shape[2]
        wrapped = first + (new.destinations - first) % (self._size * new.beams)
        stays = (new.destinations < first) | (new.destinations >= end)
        return jnp.where(stays, new.destinations, wrapped)

    def read(
        self, new: NewTokens
    ) -> tuple[Bool[Array, "slots tokens keys"], Int[Array, "slots tokens keys"]]:
        """Which keys each new token reads, and how far each key is ahead of it."""
        entry, own = jnp.arange(self.entries), new.positions[..., None]
        is_global = entry < self.global_tokens
        behind = jnp.where(is_global, own - entry, (own - entry) % self._size)
        in_window = (behind < self.window) & (own - behind >= self.global_tokens)
        visible = jnp.where(is_global, behind >= 0, in_window)
        if new.beams == 1:
            return visible, -behind
        lanes = new.visible.reshape(*new.positions.shape, -1, new.beams)
        is_ancestor = jnp.take_along_axis(lanes, (own - behind)[..., None], axis=2, mode="clip")
        visible = (visible[..., None] & is_ancestor).reshape(*new.positions.shape, -1)
        return visible, jnp.repeat(-behind, new.beams, axis=2)
