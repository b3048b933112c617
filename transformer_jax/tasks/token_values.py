"""A value for each token that needs its logits, without holding all logits at once."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax import sharding
from transformer_jax.layers.embedding import OutputLayer

FEWEST_SLICES = 4
"""Prompts and padding need no logits, and only whole slices of them can be skipped."""


def token_values(
    function: Callable[..., Array],
    outputs: Sequence[OutputLayer],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    vocabulary: int,
) -> Float[Array, "batch length values"]:
    """`function(targets, *logits)` times the weights, for a slice of each row at a time.

    The function returns [batch, tokens, values]. The gradient computes a slice's logits again.
    """
    (rows, length), mesh = targets.shape, sharding.active_mesh()
    devices = 1 if mesh is None else sharding.shards(mesh, "batch")
    logits = math.ceil(rows / devices) * length * vocabulary * len(outputs)
    slices = max(math.ceil(logits / outputs[0].compute.platform.max_logits), FEWEST_SLICES)
    size = math.ceil(length / slices)
    order = jnp.argsort(weights == 0, axis=1, stable=True)  # The tokens with weight come first.

    def sliced(x: Array) -> Array:
        x = jax.vmap(lambda row, indices: row[indices])(x, order)
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        x = x.reshape(rows, -1, size, *x.shape[2:]).swapaxes(0, 1)
        return sharding.constrain(x, None, "batch")

    def weighted(targets: Array, weights: Array, *features: Array) -> Array:
        layers = (x._replace(features=own) for x, own in zip(outputs, features, strict=True))
        return function(targets, *(layer.logits() for layer in layers)) * weights[..., None]

    @jax.checkpoint
    def unless_empty(part: list[Array]) -> Array:
        zeros = jnp.zeros(jax.eval_shape(weighted, *part).shape)
        return jax.lax.cond(part[1].any(), weighted, lambda *_: zeros, *part)

    parts = [sliced(x) for x in (targets, weights, *(output.features for output in outputs))]
    values = jax.lax.map(unless_empty, parts).swapaxes(0, 1)
    values = values.reshape(rows, -1, values.shape[-1])
    return jnp.take_along_axis(values, jnp.argsort(order, axis=1)[..., None], axis=1)


def logprobs_of(
    targets: Int[Array, "*batch"], logits: Float[Array, "*batch vocabulary"]
) -> Float[Array, "*batch"]:
    # A masked sum, unlike a gather, needs no exchange when the vocabulary is sharded.
    is_target = targets[..., None] == jnp.arange(logits.shape[-1])
    return jnp.sum(jnp.where(is_target, logits, 0), axis=-1) - jax.nn.logsumexp(logits, axis=-1)
