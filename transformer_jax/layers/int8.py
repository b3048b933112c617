"""Matrices of 8-bit integers, for inference.

Both operands of a product are rounded, each row with a scale of its own. Trained models have a few
features far larger than the rest, which would take up the whole range. So each input feature is
first standardised by its weights, and then blocks of features are mixed by a Hadamard matrix, which
leaves every dot product as it was. That needs no sample data, and no row depends on another.
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int8

MIXED_FEATURES = 32
"""The size of the blocks of features that one Hadamard matrix mixes."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8Matrix:
    """A quantised matrix: W = mean + spread * hadamard(scale * values)."""

    values: Int8[Array, "outputs inputs"]
    scale: Float[Array, "outputs"]
    mean: Float[Array, "inputs"]
    spread: Float[Array, "inputs"]

    @staticmethod
    @jax.jit
    def of(matrix: Float[Array, "*experts outputs inputs"]) -> "Int8Matrix":
        """Each expert of a stack is rounded by itself, and every array gets their axis."""
        if matrix.ndim > 2:
            return jax.vmap(Int8Matrix.of)(matrix)  # type: ignore[no-any-return]
        matrix = matrix.astype(jnp.float32)
        mean, spread = matrix.mean(axis=0), matrix.std(axis=0)
        standard = (matrix - mean) / jnp.where(spread > 0, spread, 1)
        return Int8Matrix(*_quantise_rows(_hadamard(standard)), mean, spread)

    def times(
        self, x: Float[Array, "rows inputs"], multiply: Callable[[Array, Array], Array]
    ) -> Float[Array, "rows outputs"]:
        """x Wᵀ. `multiply` computes a bᵀ for two int8 matrices."""
        values, scale = _quantise_rows(_hadamard(x * self.spread))
        sums = multiply(values, self.values)
        return sums * scale[:, None] * self.scale + jnp.sum(x * self.mean, axis=1, keepdims=True)

    def rows(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape inputs"]:
        """Looks rows up, as an embedding does. An id out of range gives NaN."""
        scale = self.scale.at[ids].get(mode="fill", wrap_negative_indices=False)
        return self.mean + self.spread * _hadamard(self.values[ids] * scale[..., None])


def _hadamard(x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows inputs"]:
    """Mixes each block of features by an orthogonal matrix that is its own inverse."""
    size = math.gcd(x.shape[-1], MIXED_FEATURES)
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    mixed = jnp.dot(x.reshape(-1, size), np.float32(signs / size**0.5), precision="highest")
    return mixed.reshape(x.shape)


def _quantise_rows(x: Float[Array, "rows inputs"]) -> tuple[Int8[Array, "rows inputs"], Array]:
    scale = jnp.max(jnp.abs(x), axis=1) / 127
    return jnp.round(x * (1 / jnp.where(scale > 0, scale, 1))[:, None]).astype(jnp.int8), scale
