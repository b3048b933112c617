"""Full attention, in which every query may read every key. The other mechanisms vary it."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import Compute
from transformer_jax.layers.attention import kernels
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kernels import Heads, Scoring


class KeysValues(NamedTuple):
    """Projected keys and values. Heads come before places, as a step of decoding reads them."""

    keys: Float[Array, "batch groups length depth"]
    values: Float[Array, "batch groups length depth"]

    @classmethod
    def of(cls, key: Heads, value: Heads) -> "KeysValues":
        return cls(key.swapaxes(1, 2), value.swapaxes(1, 2))

    def heads(self) -> tuple[Heads, Heads]:
        return self.keys.swapaxes(1, 2), self.values.swapaxes(1, 2)

    def write(self, new: "KeysValues", index: Array | int, compute: Compute) -> "KeysValues":
        def put(old: Array, part: Array) -> Array:
            if 1 in old.shape[:2] and compute.backend == "cpu":
                # With an axis of size 1, XLA copies the whole cache four times to update a slice.
                rows, groups = np.indices(old.shape[:2])
                return old.at[rows, groups, index].set(part[:, :, 0])
            return jax.lax.dynamic_update_slice_in_dim(old, part, index, axis=2)

        return KeysValues(put(self.keys, new.keys), put(self.values, new.values))


@dataclasses.dataclass(frozen=True)
class Mechanism:
    def attend(
        self, query: Heads, key: Heads, value: Heads, scoring: Scoring, layout: Layout
    ) -> Heads:
        return kernels.attend(query, key, value, _biased(query, key, scoring, layout))

    def weights(
        self, query: Heads, key: Heads, scoring: Scoring, layout: Layout
    ) -> Float[Array, "batch heads queries keys"]:
        return kernels.dense(query, key, key, _biased(query, key, scoring, layout))[1]

    def remember(self, key: Heads, value: Heads, layout: Layout) -> Any:
        """The state after a prefill. Each of its arrays has the batch as its first axis."""
        room = (0, 0), (0, 0), (0, layout.room or 0), (0, 0)
        return jax.tree.map(lambda x: jnp.pad(x, room), KeysValues.of(key, value))

    def step(
        self, query: Heads, key: Heads, value: Heads, past: Any, scoring: Scoring, layout: Layout
    ) -> tuple[Heads, Any]:
        """The output for one new token, and the state with that token in it."""
        memory: KeysValues = past.write(
            KeysValues.of(key, value), layout.mask.offset, scoring.compute
        )
        key, value = memory.heads()
        return self.attend(query, key, value, scoring, layout), memory

    def span(self, length: int) -> int:
        """The keys that a query costs, for counting arithmetic."""
        return length


FULL = Mechanism()


def weights_through_values(
    self: Mechanism, query: Heads, key: Heads, scoring: Scoring, layout: Layout
) -> Float[Array, "batch heads queries keys"]:
    """An output is a weighted sum of values, so values that are one-hot bring the weights out."""
    length = key.shape[1]
    one_hot = jnp.broadcast_to(jnp.eye(length)[:, None], (*key.shape[:3], length))
    return self.attend(query, key, one_hot, scoring, layout).swapaxes(1, 2)


def for_each_head(query: Heads, x: Heads) -> Heads:
    """Keys or values, with a group's repeated for each of its heads."""
    return jnp.repeat(x, query.shape[2] // x.shape[2], axis=2)


def _biased(query: Heads, key: Heads, scoring: Scoring, layout: Layout) -> Scoring:
    (_, queries, heads, _), keys, bias = query.shape, key.shape[1], layout.bias
    if layout.by_distance is not None:
        if layout.position is None:  # Distances are the same in each row.
            return dataclasses.replace(scoring, by_distance=layout.by_distance)
        assert layout.mask.key_segments is not None
        cached = layout.mask.key_segments.cumsum(axis=1) - 1
        ahead = (cached - layout.position[:, None])[:, None]
        bias = jnp.moveaxis(layout.by_distance(ahead), -1, 1)
    if bias is None:
        return scoring
    if bias.ndim == 3:  # [batch, queries, keys], the same for every head
        bias = bias[:, None]
    shape = jnp.broadcast_shapes(bias.shape, (1, heads, queries, keys))
    return dataclasses.replace(scoring, bias=jnp.broadcast_to(bias, shape))
