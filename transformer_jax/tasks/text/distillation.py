"""Distillation (Hinton et al., 2015): a student learns a teacher's distribution of each token."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.layers import auxiliary
from transformer_jax.layers.dropout import Key
from transformer_jax.tasks.base import Batch, Loss
from transformer_jax.tasks.token_values import logprobs_of, token_values


def distillation_loss(
    task: Any, model: Any, batch: Batch, dropout_key: Key, label_smoothing: float
) -> Loss:
    """Mixes the cross-entropy with the KL divergence from `model.reference`, the teacher.

    The reported loss stays the cross-entropy, so that it compares with a run without a teacher.
    """
    tuning, teacher, ids = task.setup.tuning, model.reference, task.tokenizer.size
    student_output = model.output_layer(task.hidden(model, batch, dropout_key))
    with auxiliary.collect():  # The teacher's own are dropped.
        teacher_output = teacher.output_layer(task.teacher.hidden(teacher, batch, None))

    def terms(targets: Array, logits: Array, teacher_logits: Array) -> Float[Array, "*batch 3"]:
        # Either table may have spare rows beyond the tokenizer's ids.
        learned, taught = (
            jax.nn.log_softmax(x[..., :ids] / tuning.temperature)
            for x in (logits, jax.lax.stop_gradient(teacher_logits))
        )
        divergence = jnp.sum(jnp.exp(taught) * (taught - learned), axis=-1)
        uniform = jax.nn.logsumexp(logits, axis=-1) - logits.mean(axis=-1)
        return jnp.stack([-logprobs_of(targets, logits), uniform, divergence], axis=-1)

    outputs, weights = (student_output, teacher_output), batch["weights"]
    values = token_values(terms, outputs, batch["targets"], weights, model.vocabulary)
    total, uniform, divergence = values.sum(axis=(0, 1))
    own = (1 - label_smoothing) * total + label_smoothing * uniform
    # The square keeps the size of the gradient the same at any temperature.
    taught = tuning.temperature**2 * divergence
    objective = (1 - tuning.teacher_share) * own + tuning.teacher_share * taught
    return Loss(objective, total, weights.sum(), {"teacher_kl": divergence})
