"""A sliding window, and with global tokens, the attention of Longformer (Beltagy et al., 2020)."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from transformer_jax.layers.attention import kernels
from transformer_jax.layers.attention.context import Layout, TokenPositions
from transformer_jax.layers.attention.kernels import Heads, Scoring
from transformer_jax.layers.attention.kv_cache import SPARE_ENTRIES, KeysValues, LayerCache
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.mechanisms import sparse
from transformer_jax.layers.attention.mechanisms.full import Blockwise, for_each_head
from transformer_jax.layers.attention.ring import Ring
from transformer_jax.layers.capping import soft_cap
from transformer_jax.layers.dropout import dropout, fold


@dataclasses.dataclass(frozen=True)
class Window(Blockwise):
    """A token reads those that are fewer than `size` positions away."""

    size: int
    global_tokens: int = 0
    """The first tokens of each text, which all others read, and which read all others."""

    def attend(
        self, query: Heads, key: Heads, value: Heads, scoring: Scoring, layout: Layout
    ) -> Heads:
        """A block of queries reads its own block of keys and those beside it, never a square."""
        if not self.global_tokens and query.shape[-1] == value.shape[-1]:
            mask = dataclasses.replace(layout.mask, window=self.size)
            windowed = dataclasses.replace(scoring, mask=mask, by_distance=layout.by_distance)
            if kernels.choose(query, key, windowed)[0] in kernels.FUSED:
                return kernels.attend(query, key, value, windowed)
        length, causal = query.shape[1], layout.mask.causal
        tokens, block = layout.token_positions(len(query), length), min(max(self.size, 32), length)
        shifts = (1,) if block == length else (0, 1) if causal else (0, 1, 2)
        # Only the text that a block begins in can have global tokens beyond the block before.
        firsts = jnp.arange(0, length, block)
        far = tokens.starts[:, firsts, None] + jnp.arange(self.global_tokens)
        is_far = (tokens.starts[:, firsts, None] >= 0) & (far < firsts[:, None] - block)

        def reachable(x: Array) -> Array:
            blocks, empty = sparse.cut(x, block), -1 if x.dtype.kind == "i" else 0
            padded = jnp.pad(blocks, [(1, 1)] + [(0, 0)] * x.ndim, constant_values=empty)
            distant = sparse.take(x, far.reshape(len(x), -1)).reshape(far.shape + x.shape[2:])
            distant = jnp.where(is_far, distant, -1) if empty else distant
            beside = [padded[shift : shift + len(blocks)] for shift in shifts]
            return jnp.concatenate([*beside, distant.swapaxes(0, 1)], axis=2)

        def read(part: Any, scoring: Scoring) -> Heads:
            (query, of_queries), (key, value, of_keys) = part
            ahead = of_keys.positions[:, None] - of_queries.positions[..., None]
            allowed = (jnp.abs(ahead) < self.size) | (of_keys.positions < self.global_tokens)[
                :, None
            ]
            allowed &= (of_keys.starts[:, None] == of_queries.starts[..., None]) & (
                of_queries.starts >= 0
            )[..., None]
            allowed &= ahead <= (0 if causal else length)
            return sparse.read(query, key, value, allowed, ahead, scoring, layout)

        queries = jax.tree.map(lambda x: sparse.cut(x, block), (query, tokens))
        keys = jax.tree.map(reachable, (key, value, tokens))
        output = sparse.block_by_block(read, (queries, keys), scoring, length)
        if causal or not self.global_tokens:
            return output
        return self._with_global_queries(output, query, key, value, tokens, scoring, layout)

    def _with_global_queries(
        self,
        output: Heads,
        query: Heads,
        key: Heads,
        value: Heads,
        tokens: TokenPositions,
        scoring: Scoring,
        layout: Layout,
    ) -> Heads:
        """Each key is scored by its own text's n-th token, so packing adds no cost."""
        (positions, starts), texts = tokens, query.shape[1] + 1
        key, value = (for_each_head(query, x).astype(jnp.float32) for x in (key, value))

        def over_text(reduce: Any, x: Array) -> Array:
            return jax.vmap(lambda row, ids: reduce(row, ids, texts)[ids])(x, starts + 1)

        @jax.checkpoint
        def nth(output: Heads, n: Array) -> tuple[Heads, None]:
            scores = jnp.sum(sparse.take(query, starts + n) * key, axis=-1) * scoring.scale
            scores = soft_cap(scores, scoring.cap)
            if layout.by_distance is not None:
                scores += layout.by_distance(positions - n)
            powers = jnp.exp(scores - over_text(jax.ops.segment_max, jax.lax.stop_gradient(scores)))
            weights = powers / over_text(jax.ops.segment_sum, powers)
            if scoring.dropout_key is not None:
                weights = dropout(
                    weights, scoring.dropout_rate, fold(scoring.dropout_key, texts + n)
                )
            whole = over_text(jax.ops.segment_sum, weights[..., None] * value)
            return jnp.where(
                ((positions == n) & (starts >= 0))[..., None, None], whole, output
            ), None

        return jax.lax.scan(nth, output, jnp.arange(self.global_tokens))[0]

    def empty_cache(
        self, slots: int, beams: int, capacity: int, kv_heads: int, head_dim: int, dtype: Any
    ) -> LayerCache:
        entries = min(self.global_tokens + self.size + SPARE_ENTRIES, capacity)
        return super().empty_cache(slots, beams, entries, kv_heads, head_dim, dtype)

    def extend(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        kv_cache: LayerCache,
        scoring: Scoring,
        layout: Layout,
    ) -> tuple[Heads, LayerCache]:
        """A chunk longer than the ring's spare entries would overwrite keys that it still needs."""
        new_tokens = layout.new_tokens
        assert isinstance(kv_cache, KeysValues) and new_tokens is not None
        ring = Ring(self.size, self.global_tokens, kv_cache.keys.shape[3] // new_tokens.beams)
        outputs, size = [], SPARE_ENTRIES * new_tokens.beams
        for chunk in (slice(first, first + size) for first in range(0, query.shape[1], size)):
            new = new_tokens.columns(chunk)
            kv_cache = kv_cache.write(key[:, chunk], value[:, chunk], ring.destinations(new))
            visible, ahead = ring.read(new)
            # XLA would compute the mask again for every head.
            mask, bias = Mask(visible=jax.lax.optimization_barrier(visible)), None
            if layout.by_distance is not None:
                bias = jnp.moveaxis(layout.by_distance(ahead), -1, 1)
            windowed = dataclasses.replace(scoring, mask=mask, bias=bias)
            outputs.append(kernels.attend(query[:, chunk], *kv_cache.heads(), windowed))
        return jnp.concatenate(outputs, axis=1), kv_cache

    def span(self, length: int) -> int:
        return min(2 * self.size + self.global_tokens, length)
