"""The table of token vectors, which can also serve as the output layer."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.capping import soft_cap
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.layers.linear import project, uniform, weight
from transformer_jax.layers.parameters import Role
from transformer_jax.sharding import constrain
from transformer_jax.utils.flax import nnx


class OutputLayer(NamedTuple):
    """The operands of logits = features tableᵀ + bias, so that a loss can compute it in chunks."""

    features: Float[Array, "*batch width"]
    table: Float[Array, "vocabulary width"] | Int8Matrix
    bias: Float[Array, "vocabulary"] | None
    compute: Compute
    cap: float | None = None
    """The logits then pass through `soft_cap`."""

    def logits(self) -> Float[Array, "*batch vocabulary"]:
        logits = project(self.features, self.table, self.compute)
        logits = constrain(logits, *("batch", "length")[: logits.ndim - 1], "vocabulary")
        logits = logits.reshape(*self.features.shape[:-1], -1)
        return soft_cap(logits if self.bias is None else logits + self.bias, self.cap)


class Embedding(nnx.Module):
    """One learned vector for each id. `as_output` uses the same table to compute logits."""

    def __init__(
        self,
        vocabulary: int,
        width: int,
        *,
        rngs: nnx.Rngs,
        zero: bool = False,
        role: Role = Role.TOKEN_TABLE,
        compute: Compute = DEFAULT,
    ) -> None:
        shape = (vocabulary, width)
        initial = jnp.zeros(shape) if zero else uniform(rngs, shape, width**-0.5)
        self.table = weight(initial, ("vocabulary", "embed"), role)
        self.compute = compute

    def __call__(self, ids: Int[Array, "batch length"]) -> Float[Array, "batch length width"]:
        """An id out of range gives NaN, where plain indexing would give another token's vector."""
        if isinstance(table := self.table.get_value(), Int8Matrix):
            return constrain(table.rows(ids), "batch", "length")
        table = constrain(jnp.asarray(table), "vocabulary", None)
        vectors = table.at[ids].get(mode="fill", wrap_negative_indices=False)
        return constrain(vectors.astype(jnp.float32), "batch", "length")

    def as_output(
        self, features: Float[Array, "*batch width"], bias: nnx.Param | None = None
    ) -> OutputLayer:
        table = self.table.get_value()
        return OutputLayer(features, table, None if bias is None else bias[...], self.compute)
