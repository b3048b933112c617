"""Cross-entropy over a vocabulary, without holding all logits at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax import sharding
from transformer_jax.tasks.base import Loss

MOST_LOGITS = 2**25
"""Logits on one device at one time: 128 MB."""
Slices = tuple[Array, Array, Array]
"""Hidden vectors, targets and weights."""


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
    return Loss(objective, jax.lax.stop_gradient(total), jnp.sum(weights, dtype=jnp.float32))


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

    def of_slice(part: Slices) -> Loss:
        return cross_entropy(head(part[0]), part[1], part[2], label_smoothing)

    def sliced(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % slices)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, slices, -1, *x.shape[2:]).swapaxes(0, 1)

    if slices <= 1:
        return of_slice((hidden, targets, weights))
    parts = jax.tree.map(sliced, (hidden, targets, weights))
    function, used = jax.closure_convert(of_slice, jax.tree.map(lambda x: x[0], parts))
    return _summed(function, parts, used)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _summed(function: Callable[..., Loss], parts: Slices, used: list[Array]) -> Loss:
    """The sum over slices. `used` has the head's trained weights."""
    return jax.tree.map(jnp.sum, jax.lax.map(lambda part: function(part, *used), parts))


@_summed.defjvp
def _summed_jvp(function: Callable[..., Loss], primals: Any, tangents: Any) -> tuple[Loss, Loss]:
    """Each slice's gradient is taken while its logits are at hand, so none is computed twice."""
    (parts, used), (moved_parts, moved_used) = primals, tangents

    def objective(hidden: Array, used: list[Array], labels: Any) -> tuple[Array, Loss]:
        loss = function((hidden, *labels), *used)
        return loss.objective, loss

    def add(sums: list[Array], part: Slices) -> tuple[list[Array], Any]:
        (of_hidden, of_used), loss = jax.grad(objective, (0, 1), has_aux=True)(
            part[0], used, part[1:]
        )
        return jax.tree.map(jnp.add, sums, of_used), (of_hidden, loss)

    of_used, (of_hidden, losses) = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, used), parts)
    pairs = zip([of_hidden, *of_used], [moved_parts[0], *moved_used], strict=True)
    change = jnp.stack([jnp.sum(slope * moved, dtype=jnp.float32) for slope, moved in pairs]).sum()
    return jax.tree.map(jnp.sum, losses), Loss(change, jnp.float32(0), jnp.float32(0))
