"""How evenly a router spreads the tokens, and the loss that keeps it even."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

ROUTING = "routing"
"""The key of a `Routing` among a block's auxiliary losses."""


class Routing(NamedTuple):
    """Sums over the real tokens, which add up over rows, layers and microbatches."""

    imbalance: Float[Array, "*rows"]
    """The balancing loss of the Switch Transformer. It is 1 a token where the loads are even."""
    loads: Float[Array, "*rows experts"]
    """The tokens that each expert got. A token that has k experts counts 1/k for each."""
    tokens: Float[Array, "*rows"]
    """The sum of the loads. It is counted apart, since that needs no pass through the model."""

    @classmethod
    def of(
        cls,
        probabilities: Float[Array, "rows length experts"],
        chosen: Array,
        real: Bool[Array, "rows length"],
    ) -> Self:
        """experts * Σ (an expert's share of the load) * (its summed probability), for each row.

        A row's shares are its own, so the loss is the same however a batch is split. `chosen` has
        each token's experts, and an index out of range for padding.
        """
        experts = probabilities.shape[-1]
        loads = jax.nn.one_hot(chosen, experts).sum(axis=(1, 2)) / chosen.shape[-1]
        tokens = real.sum(axis=1, dtype=jnp.float32)
        shares = loads / jnp.maximum(tokens[:, None], 1)
        summed = jnp.sum(probabilities, axis=1, where=real[..., None])
        return cls(experts * jnp.sum(shares * summed, axis=-1), loads, tokens)

    def over_rows(self, real: Bool[Array, "rows"] | None) -> Self:
        """The sums over the real rows, or over all if the model has made other rows of them."""
        if real is None or real.shape != self.imbalance.shape:
            real = jnp.ones(self.imbalance.shape, bool)
        return type(self)(*(jnp.sum(x.T, axis=-1, where=real) for x in self))
