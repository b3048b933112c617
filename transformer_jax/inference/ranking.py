"""Finds the highest scores without ranking the whole vocabulary."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

T = TypeVar("T")


def take(arrays: T, index: Int[Array, "slots n"]) -> T:
    """Entries of the second axis, for each slot its own."""

    def of_slot(x: Array, chosen: Array) -> Array:
        return x.at[chosen].get(mode="clip", wrap_negative_indices=False)

    return jax.tree.map(lambda x: jax.vmap(of_slot)(x, index), arrays)  # type: ignore[no-any-return]


def top_k(x: Float[Array, "slots n"], k: int) -> tuple[Array, Array]:
    """Without the barrier, XLA may fuse what follows into a full sort."""
    values, index = jax.lax.optimization_barrier(jax.lax.top_k(x, k))
    return values, index


def best_tokens(
    scores: Float[Array, "slots beams vocabulary"], shifts: Float[Array, "slots beams"], count: int
) -> tuple[Float[Array, "slots count"], Int[Array, "slots count"], Int[Array, "slots count"]]:
    """Each slot's highest `scores + shifts`, with their beams and tokens.

    They lie in the `count` blocks with the highest maxima, and taking maxima is fast.
    """
    slots, beams, vocabulary = scores.shape
    size = _block_size(vocabulary, round((beams * vocabulary / count) ** 0.5))
    padded = jnp.pad(scores, ((0, 0), (0, 0), (0, -vocabulary % size)), constant_values=-jnp.inf)
    blocks, per_beam = padded.reshape(-1, size), padded.shape[2] // size
    maxima = (blocks.max(axis=1).reshape(slots, beams, -1) + shifts[..., None]).reshape(slots, -1)
    _, chosen = top_k(maxima, min(count, maxima.shape[1]))
    parents, numbers = jnp.divmod(chosen, per_beam)
    candidates = take(blocks.reshape(slots, -1, size), chosen) + take(shifts, parents)[..., None]
    best, within = top_k(candidates.reshape(slots, -1), count)
    parents, numbers = take((parents, numbers), within // size)
    return best, parents, jnp.minimum(numbers * size + within % size, vocabulary - 1)


def _block_size(vocabulary: int, ideal: int) -> int:
    """A divisor near the ideal size, if there is one, since padding copies the scores."""
    divisors = (n for n in range(max(ideal // 2, 1), 8 * ideal) if vocabulary % n == 0)
    return min(divisors, key=lambda n: (n % 16 > 0, abs(n - ideal)), default=ideal)
