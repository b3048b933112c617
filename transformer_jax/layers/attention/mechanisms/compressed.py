"""Attention over keys and values that are compressed along the length, after Liu et al. (2018)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kernels import BLOCK, Heads, Scoring
from transformer_jax.layers.attention.mechanisms import sparse
from transformer_jax.layers.attention.mechanisms.full import Stateful
from transformer_jax.layers.positions import positions_in


@dataclasses.dataclass(frozen=True)
class Compressed(Stateful):
    """Each run of `factor` tokens has one key and one value: their means.

    Under a causal mask, a token's own run counts only as far as that token.
    """

    factor: int

    def attend(
        self, query: Heads, key: Heads, value: Heads, scoring: Scoring, layout: Layout
    ) -> Heads:
        batch, length = query.shape[:2]
        positions, starts = layout.token_positions(batch, length)
        tokens = self._means(key, positions), self._means(value, positions), positions
        # A query reads the whole runs before the last token that it may see, and that token's run.
        left = 0 if layout.mask.causal else positions_in(starts[:, ::-1])[:, ::-1]
        last = jnp.broadcast_to(jnp.arange(length) + left, starts.shape)
        is_end = (positions % self.factor == self.factor - 1) & (starts >= 0)
        ends = jnp.argsort(~is_end, axis=1)[:, : length // self.factor]
        runs = jax.tree.map(lambda x: sparse.take(x, ends), tokens)
        run_starts = sparse.take(jnp.where(is_end, starts, -1), ends)

        def read(part: Any, scoring: Scoring) -> Heads:
            query, position, start, own = part
            earlier = (run_starts[:, None] == start[..., None]) & (
                runs[2][:, None] < own[2][..., None]
            )
            itself = jnp.broadcast_to(
                jnp.eye(start.shape[1], dtype=bool), start.shape + start.shape[1:]
            )
            allowed = jnp.concatenate([earlier, itself], axis=2) & (start >= 0)[..., None]
            key, value, theirs = (jnp.concatenate(x, axis=1) for x in zip(runs, own, strict=True))
            ahead = theirs[:, None] - position[..., None]
            return sparse.read(query, key, value, allowed, ahead, scoring, layout)

        own = jax.tree.map(lambda x: sparse.take(x, last), tokens)
        size = min(BLOCK, length)
        blocks = jax.tree.map(lambda x: sparse.cut(x, size), (query, positions, starts, own))
        return sparse.block_by_block(read, blocks, scoring, length)

    def _means(self, x: Heads, positions: Int[Array, "batch length"]) -> Heads:
        """For each token, the mean of its run so far."""
        before = (positions % self.factor)[..., None, None]
        parts = (jnp.where(before >= n, jnp.roll(x, n, axis=1), 0) for n in range(self.factor))
        return (sum(parts) / (before + 1)).astype(x.dtype)

    def empty_state(
        self, rows: int, capacity: int, kv_heads: int, head_dim: int, dtype: Any
    ) -> tuple[Array, ...]:
        """Each run's key and value, and 1 + the position of its last token so far."""
        runs = -(-capacity // self.factor)
        zeros = jnp.zeros((rows, kv_heads, runs, head_dim), dtype)
        return zeros, zeros, jnp.zeros((rows, runs), jnp.int32)

    def step(
        self,
        heads: tuple[Heads, Heads, Heads],
        position: Int[Array, "rows"],
        state: tuple[Array, ...],
        scoring: Scoring,
        layout: Layout,
    ) -> tuple[Heads, tuple[Array, ...]]:
        rows, run = jnp.arange(len(position)), position // self.factor
        share = 1 / (position % self.factor + 1)[:, None, None]

        def averaged_in(means: Array, new: Heads) -> Array:
            mixed = (1 - share) * means[rows, :, run] + share * new[:, 0]
            return means.at[rows, :, run].set(mixed.astype(means.dtype))

        kept = averaged_in(state[0], heads[1]), averaged_in(state[1], heads[2])
        ends = state[2].at[rows, run].set(position + 1)
        ahead = (ends - 1 - position[:, None])[:, None]
        key, value = (x.swapaxes(1, 2) for x in kept)
        output = sparse.read(heads[0], key, value, ends[:, None] > 0, ahead, scoring, layout)
        return output, (*kept, ends)

    def span(self, length: int) -> int:
        return length // self.factor + 1
