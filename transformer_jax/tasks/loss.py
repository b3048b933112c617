"""Cross-entropy over a vocabulary, without holding all logits at once."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from transformer_jax import sharding
from transformer_jax.hardware.compute import Compute
from transformer_jax.layers.capping import soft_cap
from transformer_jax.layers.embedding import OutputLayer
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.layers.linear import product
from transformer_jax.tasks.base import Loss

LOWEST = -1e30
"""The logit of padding. Infinity would give NaN where two of them are subtracted."""


def cross_entropy(
    logits: Float[Array, "*batch classes"],
    targets: Int[Array, "*batch"],
    weights: Float[Array, "*batch"],
    label_smoothing: float = 0.0,
    classes: int | None = None,
) -> Loss:
    """In float32. Logits past `classes` are padding. A target out of range gives NaN."""
    logits, classes = logits.astype(jnp.float32), classes or logits.shape[-1]
    normaliser = jax.nn.logsumexp(logits, axis=-1, where=_real(logits, classes))
    return _loss(logits, normaliser, targets, weights, label_smoothing, classes)


def _real(logits: Float[Array, "*batch padded"], classes: int) -> Bool[Array, "padded"] | None:
    return None if classes == logits.shape[-1] else jnp.arange(logits.shape[-1]) < classes


def _loss(
    logits: Float[Array, "*batch padded"],
    normaliser: Float[Array, "*batch"],
    targets: Int[Array, "*batch"],
    weights: Float[Array, "*batch"],
    label_smoothing: float,
    classes: int,
) -> Loss:
    ids, real = jnp.arange(logits.shape[-1]), _real(logits, classes)
    # A masked sum, unlike a gather, needs no exchange when the vocabulary is sharded.
    chosen = jnp.sum(jnp.where(targets[..., None] == ids, logits, 0), axis=-1)
    wrong = ((targets < 0) | (targets >= classes)) & (weights > 0)
    total = jnp.sum(weights * jnp.where(wrong, jnp.nan, normaliser - chosen))
    objective = total
    if label_smoothing:
        uniform = jnp.sum(weights * (normaliser - jnp.sum(logits, axis=-1, where=real) / classes))
        objective = (1 - label_smoothing) * total + label_smoothing * uniform
    return Loss(objective, jax.lax.stop_gradient(total), jnp.sum(weights, dtype=jnp.float32))


def token_loss(
    output: OutputLayer,
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    label_smoothing: float = 0.0,
    max_logits: int | None = None,
) -> Loss:
    """The cross-entropy of an output layer's logits, for a slice of the tokens at a time.

    The tokens are grouped by the device that holds them. Each group sums its own gradient of the
    table, so that the devices exchange the table and its gradient once, however many slices.
    """
    (rows, length), platform = targets.shape, output.compute.platform
    down, across = math.gcd(sharding.active_shards("batch"), rows), sharding.active_shards("length")
    table, tokens = output.table, rows // down * math.ceil(length / across)
    vocabulary = len(table.values if isinstance(table, Int8Matrix) else table)
    logits = tokens * vocabulary // sharding.active_shards("vocabulary")
    slices = min(math.ceil(logits / (max_logits or platform.max_logits)), tokens)
    if slices == 1 and not platform.narrow_activations:
        return cross_entropy(output.logits(), targets, weights, label_smoothing)
    size = _rounded_up(math.ceil(tokens / slices), min(platform.vocabulary_multiple, tokens))

    def sliced(x: Array) -> Array:
        groups, rest = down * across, x.shape[2:]
        x = _padded(x, across).reshape(down, rows // down, across, -1, *rest).swapaxes(1, 2)
        x = _padded(x.reshape(groups, tokens, *rest), size)
        return sharding.constrain(x.reshape(groups, -1, size, *rest).swapaxes(0, 1), None, "tokens")

    features = output.features.astype(output.compute.activation_dtype)
    parts = _Slices(sliced(features), sliced(targets), sliced(weights))
    if isinstance(table, Int8Matrix):

        def slice_loss(part: _Slices) -> Loss:
            logits = output._replace(features=part.features).logits()
            return cross_entropy(logits, part.targets, part.weights, label_smoothing)

        return jax.tree.map(jnp.sum, jax.lax.map(slice_loss, parts))
    return _summed(output.compute, label_smoothing, output.cap, parts, table, output.bias)


class _Slices(NamedTuple):
    features: Float[Array, "*slices groups tokens width"]
    targets: Int[Array, "*slices groups tokens"]
    weights: Float[Array, "*slices groups tokens"]


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _padded(x: Array, multiple: int) -> Array:
    """Pads the second axis."""
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2))


def _prepared(
    table: Array, bias: Array | None, compute: Compute, cap: float | None
) -> tuple[Array, Array | None]:
    """Casts and pads the output table, and shards it along the vocabulary only."""
    multiple = compute.platform.vocabulary_multiple * sharding.active_shards("vocabulary")
    padding = 0, -len(table) % multiple
    if compute.activation_dtype != jnp.float32 and cap is None:
        # This moves all of a token's logits alike, which without a cap changes no probability.
        # GPT-2's lie around -100, where the steps of bfloat16 are 0.5.
        table -= jnp.mean(table, axis=0, dtype=jnp.float32)
    table = sharding.constrain(
        jnp.pad(table.astype(compute.dtype), (padding, (0, 0))), "vocabulary"
    )
    return table, None if bias is None else jnp.pad(bias, padding)


def _logits(part: _Slices, table: Array, bias: Array | None, compute: Compute, dtype: Any) -> Array:
    logits = product("gtw,vw->gtv", part.features, table, compute, dtype)
    logits = sharding.constrain(logits, "tokens", None, "vocabulary").astype(jnp.float32)
    return logits if bias is None else logits + bias


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _summed(
    compute: Compute,
    label_smoothing: float,
    cap: float | None,
    parts: _Slices,
    table: Array,
    bias: Array | None,
) -> Loss:
    prepared = _prepared(table, bias, compute, cap)

    def slice_loss(part: _Slices) -> Loss:
        logits = soft_cap(_logits(part, *prepared, compute, jnp.float32), cap)
        return cross_entropy(logits, part.targets, part.weights, label_smoothing, len(table))

    return jax.tree.map(jnp.sum, jax.lax.map(slice_loss, parts))


def _summed_with_gradients(
    compute: Compute,
    label_smoothing: float,
    cap: float | None,
    parts: _Slices,
    table: Array,
    bias: Array | None,
) -> tuple[Loss, Any]:
    """Each slice's gradient is taken while its logits are at hand, so none is computed twice."""
    vocabulary, groups = len(table), parts.targets.shape[1]
    padded, padded_bias = _prepared(table, bias, compute, cap)
    dtype = compute.activation_dtype

    def add(sums: tuple[Array, Array], part: _Slices) -> tuple[Any, Any]:
        logits = soft_cap(_logits(part, padded, padded_bias, compute, dtype), cap)
        ids = jnp.arange(len(padded))
        real = ids < vocabulary
        normaliser = _logsumexp(jnp.where(real, logits, LOWEST), compute)
        loss = _loss(logits, normaliser, part.targets, part.weights, label_smoothing, vocabulary)
        # The gradient of a logit is its probability less its share of the smoothed target.
        share = (part.targets[..., None] == ids) * (1 - label_smoothing)
        logit_grads = jnp.exp(logits - normaliser[..., None]) - share - label_smoothing / vocabulary
        if cap is not None:
            logit_grads *= 1 - (logits / cap) ** 2  # the slope of tanh
        logit_grads = jnp.where(real, logit_grads * part.weights[..., None], 0).astype(dtype)
        feature_grads = product("gtv,vw->gtw", logit_grads, padded, compute, dtype)
        table_grads = sums[0] + product("gtv,gtw->gvw", logit_grads, part.features, compute)
        bias_grads = sums[1] + jnp.sum(logit_grads, axis=1, dtype=jnp.float32)
        return (sharding.constrain(table_grads, "tokens", "vocabulary"), bias_grads), (
            feature_grads,
            loss,
        )

    zeros = jnp.zeros((groups, *padded.shape)), jnp.zeros((groups, len(padded)))
    (table_grads, bias_grads), (feature_grads, losses) = jax.lax.scan(add, zeros, parts)
    table_grads = sharding.constrain(table_grads.sum(axis=0), "vocabulary", "embed")[:vocabulary]
    bias_gradient = None if bias is None else bias_grads.sum(axis=0)[:vocabulary]
    return jax.tree.map(jnp.sum, losses), (
        feature_grads,
        table_grads.astype(table.dtype),
        bias_gradient,
    )


def _scaled_gradients(
    _: Compute, __: float, ___: float | None, gradients: Any, cotangent: Loss
) -> Any:
    feature_grads, table_grads, bias_grads = jax.tree.map(
        lambda x: (x * cotangent.objective).astype(x.dtype), gradients
    )
    return _Slices(feature_grads, None, None), table_grads, bias_grads  # type: ignore[arg-type]


_summed.defvjp(_summed_with_gradients, _scaled_gradients)


def _logsumexp(logits: Float[Array, "*batch classes"], compute: Compute) -> Float[Array, "*batch"]:
    """An accelerator reads the logits once, and keeps a running maximum beside the sum."""
    if not compute.platform.narrow_activations:
        return jax.nn.logsumexp(logits, axis=-1)

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        ratio = jnp.exp(-jnp.abs(a[0] - b[0]))
        return jnp.maximum(a[0], b[0]), jnp.where(
            a[0] > b[0], a[1] + ratio * b[1], ratio * a[1] + b[1]
        )

    start = jnp.float32(LOWEST), jnp.float32(0)
    maximum, total = jax.lax.reduce(
        (logits, jnp.ones_like(logits)), start, merge, [logits.ndim - 1]
    )
    return maximum + jnp.log(total)
