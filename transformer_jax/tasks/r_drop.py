"""R-Drop (Liang et al., 2021): two passes under different dropout should predict alike."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.tasks.base import Loss
from transformer_jax.tasks.loss import cross_entropy

Logits = Float[Array, "batch length vocabulary"]


def r_drop_loss(
    logits: tuple[Logits, Logits],
    targets: Int[Array, "batch length"],
    weights: Float[Array, "batch length"],
    label_smoothing: float,
    strength: float,
) -> Loss:
    """The mean of the two cross-entropies, plus `strength` (KL(p, q) + KL(q, p)) / 2."""
    first, second = (cross_entropy(x, targets, weights, label_smoothing) for x in logits)
    p, q = (jax.nn.log_softmax(x.astype(jnp.float32)) for x in logits)
    divergence = jnp.sum(weights * jnp.sum((jnp.exp(p) - jnp.exp(q)) * (p - q), axis=-1)) / 2
    objective = (first.objective + second.objective) / 2 + strength * divergence
    return Loss(objective, (first.total + second.total) / 2, first.weight)
