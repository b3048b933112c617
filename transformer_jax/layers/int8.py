"""Matrices of 8-bit integers, for inference.

Both operands of a product are rounded, each row with a scale of its own. Trained models have a few
features far larger than the rest, which would take up the whole range. So each input feature is
first standardised by its weights, and then blocks of features are mixed by a Hadamard matrix, which
leaves every dot product as it was. That needs no sample data, and no row depends on another.
"""

import dataclasses
import math
import re
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Int8

MIXED_FEATURES = 32
ROUNDED = re.compile(r".*blocks\..*\.kernel|(.*\.)?(embedding|output)\.table")
"""The weights that hold nearly all bytes: the blocks' matrices, and the tables of tokens."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8Matrix:
    """W = mean + spread * mixed(scale * values)."""

    values: Int8[Array, "outputs inputs"]
    scale: Float[Array, "outputs"]
    mean: Float[Array, "inputs"]
    spread: Float[Array, "inputs"]

    @staticmethod
    @jax.jit
    def of(matrix: Float[Array, "outputs inputs"]) -> "Int8Matrix":
        matrix = matrix.astype(jnp.float32)
        mean, spread = matrix.mean(axis=0), matrix.std(axis=0)
        standard = (matrix - mean) / jnp.where(spread > 0, spread, 1)
        return Int8Matrix(*_rounded(_mixed(standard)), mean, spread)

    def times(
        self, x: Float[Array, "rows inputs"], multiply: Callable[[Array, Array], Array]
    ) -> Float[Array, "rows outputs"]:
        """x Wᵀ, given that product for integers."""
        values, scale = _rounded(_mixed(x * self.spread))
        sums = multiply(values, self.values)
        return sums * scale[:, None] * self.scale + jnp.sum(x * self.mean, axis=1, keepdims=True)

    def rows(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape inputs"]:
        """An id out of range gives NaN."""
        scale = self.scale.at[ids].get(mode="fill", wrap_negative_indices=False)
        return self.mean + self.spread * _mixed(self.values[ids] * scale[..., None])


def quantise(name: str, weight: Array) -> Array | Int8Matrix:
    """A model's weight as `precision=int8` keeps it."""
    if weight.ndim != 2 or not ROUNDED.fullmatch(name):
        return weight
    return jax.block_until_ready(Int8Matrix.of(weight))


def _mixed(x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows inputs"]:
    """It is its own inverse."""
    size = math.gcd(x.shape[-1], MIXED_FEATURES)
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    mixed = jnp.dot(x.reshape(-1, size), np.float32(signs / size**0.5), precision="highest")
    return mixed.reshape(x.shape)


def _rounded(x: Float[Array, "rows inputs"]) -> tuple[Int8[Array, "rows inputs"], Array]:
    scale = jnp.max(jnp.abs(x), axis=1) / 127
    return jnp.round(x * (1 / jnp.where(scale > 0, scale, 1))[:, None]).astype(jnp.int8), scale
