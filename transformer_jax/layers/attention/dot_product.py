"""Scaled dot-product attention: the definition that every kernel must equal."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.capping import soft_cap
from transformer_jax.layers.dropout import Key, dropout
from transformer_jax.layers.linear import product


def scaled_dot_product_attention(
    query: Float[Array, "*batch queries head_dim"],
    key: Float[Array, "*batch keys head_dim"],
    value: Float[Array, "*batch keys values"],
    mask: Shaped[Array, "*#batch #queries #keys"] | None = None,
    *,
    bias: Float[Array, "*#batch #queries #keys"] | None = None,
    scale: float | None = None,
    cap: float | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Key = None,
    compute: Compute = DEFAULT,
) -> tuple[Float[Array, "*batch queries values"], Float[Array, "*batch queries keys"]]:
    """Returns softmax(Q Kᵀ / √head_dim + bias) V, and the weights of the softmax.

    Args:
        query: What each token looks for.
        key: What each token is found by.
        value: What each token hands over.
        mask: A 0 blocks a key. A query with every key blocked gets zeros.
        cap: Each score s becomes cap tanh(s / cap), before the bias is added.
        dropout_rate: The share of the weights that are dropped.

    Example:
        y, weights = tj.scaled_dot_product_attention(x, x, x, mask=jnp.tri(5))
    """
    batch = jnp.broadcast_shapes(*(jnp.shape(x)[:-2] for x in (query, key, value)))
    query, key, value = (
        jnp.broadcast_to(jnp.asarray(x), batch + jnp.shape(x)[-2:]) for x in (query, key, value)
    )
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = soft_cap(product("...qd,...kd->...qk", query, key, compute) * scale, cap)
    if bias is not None:
        scores += bias
    weights = masked_softmax(scores, None if mask is None else jnp.asarray(mask) != 0)
    kept = dropout(weights, dropout_rate, dropout_key)
    return product("...qk,...kd->...qd", kept, value, compute), weights


@jax.custom_jvp
def masked_softmax(scores: Float[Array, "*batch keys"], allowed: Array | None) -> Array:
    lowest = jnp.finfo(scores.dtype).min
    if allowed is not None:
        scores = jnp.where(allowed, scores, -jnp.inf)
    powers = jnp.exp(scores - jnp.max(scores, axis=-1, keepdims=True, initial=lowest))
    # The largest power is 1, so the floor matters only where all are 0.
    return powers * (1 / jnp.maximum(jnp.sum(powers, axis=-1, keepdims=True), 1))


@masked_softmax.defjvp
def _softmax_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """dw = w (ds - Σ w ds) needs the weights alone, and is 0 wherever they are."""
    weights, change = masked_softmax(*primals), tangents[0]
    return weights, weights * (change - jnp.sum(weights * change, axis=-1, keepdims=True))
