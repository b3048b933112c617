"""Full attention, in which every query may read every key. The other mechanisms vary it."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.layers.attention import kernels
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kernels import Heads, Scoring
from transformer_jax.layers.attention.kv_cache import BeamState, KeysValues, LayerCache

Weights = Float[Array, "batch heads queries keys"]


@dataclasses.dataclass(frozen=True)
class Mechanism:
    def attend(
        self, query: Heads, key: Heads, value: Heads, scoring: Scoring, layout: Layout
    ) -> Heads:
        return kernels.attend(query, key, value, _biased(query, key, scoring, layout))

    def weights(self, query: Heads, key: Heads, scoring: Scoring, layout: Layout) -> Weights:
        return kernels.dense(query, key, key, _biased(query, key, scoring, layout))[1]

    def empty_cache(
        self, slots: int, beams: int, capacity: int, kv_heads: int, head_dim: int, dtype: Any
    ) -> LayerCache:
        zeros = jnp.zeros((slots, capacity * beams, kv_heads, head_dim), dtype)
        return KeysValues.of(zeros, zeros)

    def extend(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        kv_cache: LayerCache,
        scoring: Scoring,
        layout: Layout,
    ) -> tuple[Heads, LayerCache]:
        """The output for the new tokens, and the cache with those tokens in it."""
        assert isinstance(kv_cache, KeysValues) and layout.new_tokens is not None
        kv_cache = kv_cache.write(key, value, layout.new_tokens.destinations)
        return self.attend(query, *kv_cache.heads(), scoring, layout), kv_cache

    def span(self, length: int) -> int:
        """The keys that a query reads, for counting arithmetic."""
        return length


FULL = Mechanism()


@dataclasses.dataclass(frozen=True)
class Blockwise(Mechanism):
    """A mechanism that works block by block, and so never holds all of its weights."""

    def weights(self, query: Heads, key: Heads, scoring: Scoring, layout: Layout) -> Weights:
        """An output is a weighted sum of values, so one-hot values bring the weights out."""
        length = key.shape[1]
        one_hot = jnp.broadcast_to(jnp.eye(length)[:, None], (*key.shape[:3], length))
        return self.attend(query, key, one_hot, scoring, layout).swapaxes(1, 2)


@dataclasses.dataclass(frozen=True)
class Stateful(Blockwise, abc.ABC):
    """A mechanism whose cache is smaller than all keys, since each token overwrites some of it."""

    @abc.abstractmethod
    def empty_state(
        self, rows: int, capacity: int, kv_heads: int, head_dim: int, dtype: Any
    ) -> tuple[Array, ...]: ...

    @abc.abstractmethod
    def step(
        self,
        heads: tuple[Heads, Heads, Heads],
        position: Int[Array, "rows"],
        state: tuple[Array, ...],
        scoring: Scoring,
        layout: Layout,
    ) -> tuple[Heads, tuple[Array, ...]]:
        """The output for one token's query, key and value in each row, and the next state."""

    def empty_cache(
        self, slots: int, beams: int, capacity: int, kv_heads: int, head_dim: int, dtype: Any
    ) -> LayerCache:
        state = self.empty_state(slots * beams, capacity, kv_heads, head_dim, dtype)
        return BeamState(tuple(x.reshape(slots, beams, *x.shape[1:]) for x in state))

    def extend(
        self,
        query: Heads,
        key: Heads,
        value: Heads,
        kv_cache: LayerCache,
        scoring: Scoring,
        layout: Layout,
    ) -> tuple[Heads, LayerCache]:
        assert isinstance(kv_cache, BeamState) and layout.new_tokens is not None

        def step(state: tuple[Array, ...], token: tuple[Array, ...]) -> tuple[Any, Array]:
            query, key, value = (x[:, None] for x in token[:3])
            output, state = self.step((query, key, value), token[3], state, scoring, layout)
            return state, output[:, 0]

        inputs = query, key, value, layout.new_tokens.positions
        return kv_cache.scan(step, inputs, layout.new_tokens.real)


def for_each_head(query: Heads, x: Heads) -> Heads:
    """Keys or values, repeated for each of the heads that share them."""
    return jnp.repeat(x, query.shape[2] // x.shape[2], axis=2)


def _biased(query: Heads, key: Heads, scoring: Scoring, layout: Layout) -> Scoring:
    (_, queries, heads, _), keys, bias = query.shape, key.shape[1], layout.bias
    if layout.by_distance is not None and bias is None:  # Distances are the same in each row.
        return dataclasses.replace(scoring, by_distance=layout.by_distance)
    if bias is None:
        return scoring
    if bias.ndim == 3:  # [batch, queries, keys], the same for every head
        bias = bias[:, None]
    shape = jnp.broadcast_shapes(bias.shape, (1, heads, queries, keys))
    return dataclasses.replace(scoring, bias=jnp.broadcast_to(bias, shape))
