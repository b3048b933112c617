"""Linear attention (Katharopoulos et al., 2020): φ(q)·φ(k) in place of exp(q·k), with φ = elu + 1.

The output is φ(q) Σ φ(k) vᵀ over φ(q) Σ φ(k), and those sums are a state of fixed size. Values get
a further feature that is always 1, so that one sum serves above and below the line.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kernels import Heads, Scoring
from transformer_jax.layers.attention.mechanisms import sparse
from transformer_jax.layers.attention.mechanisms.full import Stateful, for_each_head
from transformer_jax.layers.linear import product

CHUNK = 64
Sums = Float[Array, "batch kv_heads head_dim head_dim+1"]


@dataclasses.dataclass(frozen=True)
class LinearAttention(Stateful):
    """It runs in float32, since its sums grow with the length."""

    def attend(
        self, query: Heads, key: Heads, value: Heads, scoring: Scoring, layout: Layout
    ) -> Heads:
        starts = layout.token_positions(*query.shape[:2]).starts
        key, value = (for_each_head(query, x) for x in (_features(key), _with_one(value, starts)))
        parts = _features(query), key, value, starts
        sums = _sums_so_far(*parts, inclusive=True)
        if not layout.mask.causal:
            sums += _sums_so_far(*(x[:, ::-1] for x in parts), inclusive=False)[:, ::-1]
        return _divided(sums)

    def empty_state(
        self, rows: int, capacity: int, kv_heads: int, head_dim: int, dtype: Any
    ) -> tuple[Array, ...]:
        return (jnp.zeros((rows, kv_heads, head_dim, head_dim + 1)),)

    def step(
        self,
        heads: tuple[Heads, Heads, Heads],
        position: Int[Array, "rows"],
        state: tuple[Array, ...],
        scoring: Scoring,
        layout: Layout,
    ) -> tuple[Heads, tuple[Array, ...]]:
        query, key, value = heads
        value = _with_one(value, position[:, None])
        sums = state[0] + product("blgd,blge->bgde", _features(key), value)
        grouped = _features(query).reshape(len(query), key.shape[2], -1, query.shape[3])
        return _divided(product("bgrd,bgde->bgre", grouped, sums)).reshape(query.shape), (sums,)

    def span(self, length: int) -> int:
        return min(2 * CHUNK, length)


def _features(x: Heads) -> Heads:
    x = x.astype(jnp.float32)
    return jnp.where(x > 0, x + 1, jnp.exp(jnp.minimum(x, 0)))


def _with_one(value: Heads, starts: Int[Array, "batch length"]) -> Heads:
    extended = jnp.pad(value.astype(jnp.float32), [(0, 0)] * 3 + [(0, 1)], constant_values=1)
    return extended * (starts >= 0)[..., None, None]


def _divided(sums: Heads) -> Heads:
    return sums[..., :-1] / jnp.maximum(sums[..., -1:], 1e-12)


def _sums_so_far(
    query: Heads, key: Heads, value: Heads, starts: Int[Array, "batch length"], *, inclusive: bool
) -> Heads:
    """Σ (q·k) v over the earlier tokens of a query's text, and with `inclusive`, over itself."""
    size = min(CHUNK, query.shape[1])
    order = jnp.tri(size, k=0 if inclusive else -1, dtype=bool)

    def chunk(
        carry: tuple[Sums, Array], part: tuple[Array, ...]
    ) -> tuple[tuple[Sums, Array], Heads]:
        (state, text), (query, key, value, starts) = carry, part
        allowed = (starts[:, :, None] == starts[:, None]) & order
        scores = product("bqhd,bkhd->bhqk", query, key) * allowed[:, None]
        before = product("bqhd,bhde->bqhe", query, state) * (starts == text)[..., None, None]
        last = starts[:, -1:]
        added = product("bkhd,bkhe->bhde", key * (starts == last)[..., None, None], value)
        state = state * (last == text)[..., None, None] + added
        return (state, last), before + product("bhqk,bkhe->bqhe", scores, value)

    empty = jnp.zeros((len(key), *key.shape[2:], value.shape[3])), jnp.full((len(key), 1), -1)
    chunks = tuple(sparse.cut(x, size) for x in (query, key, value, starts))
    sums = jax.lax.scan(jax.checkpoint(chunk, prevent_cse=False), empty, chunks)[1]
    return sparse.joined(sums, query.shape[1])
