"""DETR's loss: each object is matched with the one query that suits it best."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from transformer_jax.models.detr import Detections

Boxes = Float[Array, "*batch 4"]
"""The centre's x and y, the width and the height."""
L1_WEIGHT, GIOU_WEIGHT, NO_OBJECT_WEIGHT = 5.0, 2.0, 0.1


def generalised_iou(a: Boxes, b: Boxes) -> Float[Array, "*batch"]:
    """Intersection over union, less the share of the box around both that neither covers."""
    (low_a, high_a), (low_b, high_b) = (
        (x[..., :2] - x[..., 2:] / 2, x[..., :2] + x[..., 2:] / 2) for x in (a, b)
    )
    shared = jnp.maximum(jnp.minimum(high_a, high_b) - jnp.maximum(low_a, low_b), 0).prod(axis=-1)
    union = a[..., 2] * a[..., 3] + b[..., 2] * b[..., 3] - shared + 1e-12
    around = (jnp.maximum(high_a, high_b) - jnp.minimum(low_a, low_b)).prod(axis=-1) + 1e-12
    return shared / union - (around - union) / around


def matching_loss(
    detections: Detections,
    labels: Int[Array, "objects"],
    boxes: Float[Array, "objects 4"],
    real: Bool[Array, "objects"],
) -> Float[Array, ""]:
    """For one picture: the queries' weighted mean class loss, plus the objects' mean box loss."""
    logprobs, predicted = (
        jax.nn.log_softmax(detections.logits.astype(jnp.float32)),
        detections.boxes[None],
    )
    queries, no_object = len(logprobs), logprobs.shape[1] - 1
    box_cost = L1_WEIGHT * jnp.abs(boxes[:, None] - predicted).sum(axis=-1)
    box_cost += GIOU_WEIGHT * (1 - generalised_iou(boxes[:, None], predicted))
    # Padding costs the same with every query, so it takes whichever the objects leave.
    cost = jnp.where(real[:, None], box_cost - jnp.exp(logprobs[:, labels].T), 0)
    objects, chosen = optax.assignment.hungarian_algorithm(
        jnp.nan_to_num(jax.lax.stop_gradient(cost))
    )
    targets = (
        jnp.full(queries, no_object).at[chosen].set(jnp.where(real, labels, no_object)[objects])
    )
    weights = jnp.where(targets == no_object, NO_OBJECT_WEIGHT, 1.0)
    classes = -jnp.sum(weights * logprobs[jnp.arange(queries), targets]) / weights.sum()
    return classes + jnp.sum(box_cost[objects, chosen] * real[objects]) / jnp.maximum(real.sum(), 1)
