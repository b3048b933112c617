"""Cross-entropy over a vocabulary, without holding all logits at once."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax import sharding
from transformer_jax.tasks.base import Loss

MOST_LOGITS = 2**25
"""Logits on one device at one time: 128 MB."""


def cross_entropy(
    logits: Float[Array, "*batch classes"],
    targets: Int[Array, "*batch"],
    weights: Float[Array, "*batch"],
    label_smoothing: float = 0.0,
) -> Loss:
    """In float32. A target out of range gives NaN, and is never clamped."""
    logits = logits.astype(jnp.float32)
    classes = logits.shape[-1]
    normaliser = jax.nn.logsumexp(logits, axis=-1)
    # A masked sum, unlike a gather, needs no exchange when the vocabulary is sharded.
    chosen = jnp.sum(jnp.where(targets[..., None] == jnp.arange(classes), logits, 0), axis=-1)
    wrong = ((targets < 0) | (targets >= classes)) & (weights > 0)
    total = jnp.sum(weights * jnp.where(wrong, jnp.nan, normaliser - chosen))
    objective = total
    if label_smoothing:
        uniform = jnp.sum(weights * (normaliser - jnp.mean(logits, axis=-1)))
        objective = (1 - label_smoothing) * total + label_smoothing * uniform
    return Loss(objective, total, jnp.sum(weights, dtype=jnp.float32))


def token_loss(
    head: Callable[[Array], Array],
    vocabulary: int,
    hidden: Float[Array, "batch length width"],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    label_smoothing: float = 0.0,
    most_logits: int = MOST_LOGITS,
) -> Loss:
    """The cross-entropy of `head(hidden)`, a slice of the length at a time."""
    rows, length = targets.shape
    mesh = sharding.active_mesh()
    per_place = rows * vocabulary / (1 if mesh is None else mesh.size)
    slices = min(math.ceil(length * per_place / most_logits), length)

    def of_slice(part: tuple[Array, Array, Array]) -> Loss:
        return cross_entropy(head(part[0]), part[1], part[2], label_smoothing)

    def sliced(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % slices)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, slices, -1, *x.shape[2:]).swapaxes(0, 1)

    if slices <= 1:
        return of_slice((hidden, targets, weights))
    parts = jax.tree.map(sliced, (hidden, targets, weights))
    return jax.tree.map(jnp.sum, jax.lax.map(jax.checkpoint(of_slice, prevent_cse=False), parts))
