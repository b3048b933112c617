"""The table of token vectors, which can also serve as the output layer."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax._flax import nnx
from transformer_jax.hardware import DEFAULT, Compute
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.layers.linear import project, uniform, weight
from transformer_jax.sharding import constrain


class Embedding(nnx.Module):
    def __init__(
        self,
        vocabulary: int,
        width: int,
        *,
        rngs: nnx.Rngs,
        zero: bool = False,
        compute: Compute = DEFAULT,
    ) -> None:
        shape = (vocabulary, width)
        start = jnp.zeros(shape) if zero else uniform(rngs, shape, width**-0.5)
        self.table = weight(start, ("vocabulary", "embed"))
        self.compute = compute

    def __call__(self, ids: Int[Array, "batch length"]) -> Float[Array, "batch length width"]:
        """An id out of range gives NaN, where plain indexing would give another token's vector."""
        if isinstance(table := self.table.get_value(), Int8Matrix):
            return constrain(table.rows(ids), "batch")
        table = constrain(jnp.asarray(table), "vocabulary", None)
        vectors = table.at[ids].get(mode="fill", wrap_negative_indices=False)
        return constrain(vectors.astype(jnp.float32), "batch")

    def logits(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch vocabulary"]:
        logits = project(x, self.table.get_value(), self.compute)
        return constrain(logits, "batch", "vocabulary").reshape(*x.shape[:-1], -1)
