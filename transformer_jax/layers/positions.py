"""Position encodings: sinusoidal, learned, RoPE, ALiBi and T5's. Angles are always float32."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.linear import uniform, weight
from transformer_jax.layers.parameters import Role
from transformer_jax.utils.flax import nnx

Sinusoids = Literal["pairs", "halves", "fairseq"]


def or_one_segment(segments: Int[Array, "batch length"] | None, shape: tuple[int, ...]) -> Array:
    """Without segment ids, each row is one segment and has no padding."""
    return jnp.ones(shape[:2], jnp.int32) if segments is None else jnp.asarray(segments)


def positions_in(segments: Int[Array, "batch length"]) -> Int[Array, "batch length"]:
    """Each token's position within its segment, so that neither padding nor packing moves it."""
    index = jnp.arange(segments.shape[1])
    begins = segments != jnp.roll(segments, 1, axis=1)
    return index - jax.lax.cummax(jnp.where(begins, index, 0), axis=1)


def frequencies(size: int, base: float = 10_000.0) -> Float[np.ndarray, "half"]:
    """The angle per position of each pair of features: base^(-2i / size)."""
    return (base ** (-np.arange(0, size, 2) / size)).astype(np.float32)


def sinusoidal_positions(
    positions: Int[Array, "*batch"], width: int, layout: Sinusoids = "pairs"
) -> Float[Array, "*batch width"]:
    """PE[2i] = sin(position / 10000^(2i / width)), and PE[2i + 1] is its cosine.

    Args:
        layout: `pairs` is as above. `halves`, which is Marian's, has all sines before the cosines.
            So has `fairseq`, whose positions count from 2, and whose last frequency is 1 / 10000.

    Example:
        y = x + tj.sinusoidal_positions(jnp.arange(5), 32)
    """
    rates = frequencies(width)
    if layout == "fairseq":
        positions, rates = positions + 2, np.geomspace(1, 1e-4, width // 2, dtype=np.float32)
    angles = jnp.asarray(positions, jnp.float32)[..., None] * rates
    waves = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1 if layout == "pairs" else -2)
    waves = waves.reshape(*angles.shape[:-1], -1)[..., :width]
    return jnp.pad(waves, [(0, 0)] * (waves.ndim - 1) + [(0, width - waves.shape[-1])])


def sinusoids_of_rows(
    positions: Int[Array, "batch length"], width: int, layout: Sinusoids
) -> Float[Array, "batch length width"]:
    """The same from one table for all rows, whose positions must be below their length.

    A row of one token, which is how decoding passes each new token, may be at any position.
    """
    if (length := positions.shape[1]) == 1:
        return sinusoidal_positions(positions, width, layout)
    return sinusoidal_positions(jnp.arange(length), width, layout)[positions]


def grid_positions(
    rows: Float[Array, "*grid"], columns: Float[Array, "*grid"], width: int
) -> Float[Array, "*grid width"]:
    """Sinusoids of the row in the first half of the features, and of the column in the second."""
    halves = (
        sinusoidal_positions(rows, width // 2),
        sinusoidal_positions(columns, width - width // 2),
    )
    return jnp.concatenate(halves, axis=-1)


class LearnedPositions(nnx.Module):
    """One learned vector for each position.

    Args:
        length: The number of positions.

    Example:
        y = x + tj.LearnedPositions(16, 32, rngs=rngs)(jnp.arange(5))
    """

    def __init__(self, length: int, width: int, *, rngs: nnx.Rngs) -> None:
        self.table = weight(
            uniform(rngs, (length, width), 0.02), (None, "embed"), Role.POSITION_TABLE
        )

    def __call__(self, positions: Int[Array, "*batch length"]) -> Float[Array, "*batch length d"]:
        if positions.shape[-1] > self.table.shape[0]:
            raise UserError(
                f"{positions.shape[-1]} tokens are more than the {self.table.shape[0]} positions "
                "that this model has learned. Shorten the input."
            )
        return self.table[...][positions]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RoPE:
    """Rotates queries and keys by their positions, so that scores depend on distance alone.

    Feature i is paired with feature i + head_dim/2, the layout of published checkpoints.
    """

    cos: Float[Array, "#batch length 1 1 half"]
    signed_sin: Float[Array, "#batch length 1 2 half"]

    @classmethod
    def at(
        cls,
        positions: Int[Array, "#batch length"],
        rates: np.ndarray,
        compute: Compute = DEFAULT,
        gain: float = 1.0,
    ) -> "RoPE":
        """`gain` multiplies the rotated vectors."""
        angles = jnp.asarray(positions, jnp.float32)[..., None, None, None] * rates
        tables = gain * jnp.cos(angles), gain * jnp.sin(angles)
        # Left alone, XLA fuses the sines into every head of every layer and computes them anew.
        # On a CPU it does so even through a barrier, but not out of a loop.
        if compute.backend == "cpu":
            tables = jax.lax.map(lambda i: jax.lax.select_n(i, *tables), jnp.arange(2))
        cos, sin = jax.lax.optimization_barrier(tables)
        return cls(cos, sin * np.array([[-1], [1]], np.float32))

    def __call__(self, x: Float[Array, "batch length heads head_dim"]) -> Array:
        # (a, b) -> (a cos - b sin, b cos + a sin), without a concatenation, which a CPU is slow at.
        halves = x.astype(jnp.float32).reshape(*x.shape[:-1], 2, -1)
        rotated = halves * self.cos + jnp.flip(halves, axis=-2) * self.signed_sin
        return rotated.reshape(x.shape).astype(x.dtype)


def rotary_positions(
    positions: Int[Array, "#batch length"], depth: int, base: float = 10_000.0
) -> RoPE:
    """Returns RoPE, as a function that rotates queries or keys.

    Args:
        depth: The features of one head.
        base: The slowest pair of features turns by about 1 / base for each position.

    Example:
        y = attention(x, rotary=tj.rotary_positions(jnp.arange(5)[None], 8))
    """
    return RoPE.at(positions, frequencies(depth, base))


def stretched(
    rates: Float[np.ndarray, "half"], factor: float, band: tuple[float, float] | None
) -> Float[np.ndarray, "half"]:
    """RoPE's frequencies for a context `factor` times as long.

    Without a band all are slowed. With one, as in Llama 3, wavelengths below it keep their rate,
    those above it are slowed, and those within are blended.
    """
    kept: np.ndarray | float = 0.0
    if band is not None:
        kept = np.clip((rates / (2 * np.pi) - 1 / band[1]) / (1 / band[0] - 1 / band[1]), 0, 1)
    return np.asarray(rates * (kept + (1 - kept) / factor), np.float32)


def yarn(
    size: int, base: float, factor: float, context: int, turns: tuple[float, float]
) -> Float[np.ndarray, "half"]:
    """YaRN's frequencies (Peng et al., 2023) for `factor` times the `context` that was trained on.

    Pairs of features that make more than turns[0] turns in that context keep their rate, and those
    that make fewer than turns[1] are slowed. Those between are blended by their index.
    """
    first, last = size * np.log(context / (2 * np.pi * np.array(turns))) / (2 * np.log(base))
    first, last = max(np.floor(first), 0), min(np.ceil(last), size - 1)
    slowed = np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
    return np.asarray(frequencies(size, base) * (1 - slowed + slowed / factor), np.float32)


def yarn_gain(factor: float, strength: float = 1.0) -> float:
    """YaRN's factor on queries and keys, which keeps attention as sharp over a longer context."""
    return 1 + 0.1 * strength * float(np.log(max(factor, 1)))


def alibi(ahead: Int[Array, "*shape"], heads: int) -> Float[Array, "*shape heads"]:
    """ALiBi (Press et al., 2022): each head's scores fall with distance, at a slope of its own.

    With n heads, a power of two, the slopes are 2^(-8/n), 2^(-16/n) and so on. Further heads take
    every other slope of the next power of two.

    Args:
        ahead: A key's position less the query's.

    Example:
        bias = tj.alibi(jnp.arange(5) - jnp.arange(5)[:, None], heads=4)  # [5, 5, 4]
        y = attention(x, bias=bias.transpose(2, 0, 1)[None])
    """
    n = 2 ** (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, n + 1), np.arange(heads - n) + 0.5])
    return -jnp.abs(ahead)[..., None] * (2 ** (-8 * steps / n)).astype(np.float32)


class RelativePositions(nnx.Module):
    """T5's learned bias on each head's scores, by the distance from query to key.

    Short distances have a bucket each, and longer ones share buckets that grow geometrically.
    """

    def __init__(
        self, heads: int, buckets: int = 32, reach: int = 128, *, causal: bool, rngs: nnx.Rngs
    ) -> None:
        self.table = weight(uniform(rngs, (buckets, heads), 0.02), (None, "heads"), Role.MATRIX)
        self.reach, self.causal = reach, causal

    def __call__(self, ahead: Int[Array, "*shape"]) -> Float[Array, "*shape heads"]:
        by_distance = self.table[...][self._buckets()].astype(jnp.float32)
        return by_distance[jnp.clip(ahead, -self.reach, self.reach) + self.reach]

    def _buckets(self) -> Int[np.ndarray, "distances"]:
        ahead = np.arange(-self.reach, self.reach + 1)
        count = self.table.shape[0] // (1 if self.causal else 2)
        exact, distance = count // 2, np.maximum(-ahead, 0) if self.causal else np.abs(ahead)
        growth = np.log(np.maximum(distance, exact) / exact) / np.log(self.reach / exact)
        far = np.minimum(exact + (growth * (count - exact) + 1e-9).astype(int), count - 1)
        return np.where(distance < exact, distance, far) + count * (ahead > 0) * (not self.causal)
