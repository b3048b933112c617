"""Ways to tell a model where each token stands. Angles are always float32."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer_jax._flax import nnx
from transformer_jax.errors import UserError
from transformer_jax.layers.linear import uniform, weight


def positions_in(segments: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's place within its segment, so that neither padding nor packing moves it."""
    index = jnp.arange(segments.shape[1])
    begins = segments != jnp.roll(segments, 1, axis=1)
    return index - jax.lax.cummax(jnp.where(begins, index, 0), axis=1)


def frequencies(depth: int, base: float = 10_000.0) -> Float[np.ndarray, "half"]:
    """base^(-2i / depth)"""
    return (base ** (-np.arange(0, depth, 2) / depth)).astype(np.float32)


def sinusoidal_positions(
    positions: Int[Array, "*batch"], width: int
) -> Float[Array, "*batch width"]:
    """PE[2i] = sin(position / 10000^(2i / width)), and PE[2i + 1] is its cosine."""
    angles = jnp.asarray(positions, jnp.float32)[..., None] * frequencies(width)
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return pairs.reshape(*angles.shape[:-1], -1)[..., :width]


class LearnedPositions(nnx.Module):
    """One learned vector for each place."""

    def __init__(self, length: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.table = weight(uniform(rngs, (length, width), 0.02), (None, "embed"))

    def __call__(self, positions: Int[Array, "*batch length"]) -> Float[Array, "*batch length d"]:
        if positions.shape[-1] > self.table.shape[0]:
            raise UserError(
                f"{positions.shape[-1]} tokens are more than the {self.table.shape[0]} positions "
                "that this model has learned. Shorten the input."
            )
        return self.table[...][positions]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rotary:
    """Turns queries and keys by their positions, so that scores depend on distance alone.

    Feature i is paired with feature i + depth/2, the layout of published checkpoints.
    """

    cos: Float[Array, "#batch length 1 1 half"]
    signed_sin: Float[Array, "#batch length 1 2 half"]

    @classmethod
    def at(cls, positions: Int[Array, "#batch length"], rates: np.ndarray) -> "Rotary":
        angles = jnp.asarray(positions, jnp.float32)[..., None, None, None] * rates
        tables = jnp.cos(angles), jnp.sin(angles) * np.array([[-1], [1]], np.float32)
        # Left alone, XLA fuses the sines into every head of every layer and computes them anew.
        return cls(*jax.lax.optimization_barrier(tables))

    def __call__(self, x: Float[Array, "batch length heads depth"]) -> Array:
        # (a, b) -> (a cos - b sin, b cos + a sin), without a concatenation, which a CPU is slow at.
        halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
        turned = halves * self.cos + jnp.flip(halves, axis=-2) * self.signed_sin
        return turned.reshape(x.shape).astype(x.dtype)


def rotary_positions(
    positions: Int[Array, "#batch length"], depth: int, base: float = 10_000.0
) -> Rotary:
    return Rotary.at(positions, frequencies(depth, base))
