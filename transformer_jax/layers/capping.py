"""The soft limit that some models put on their logits and attention scores."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def soft_cap(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    """cap tanh(x / cap), which leaves small values nearly as they are. None caps nothing."""
    return x if cap is None else cap * jnp.tanh(x / cap)
