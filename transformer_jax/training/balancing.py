"""Adds the balancing loss of a mixture of experts to a task's loss, and logs the experts' loads."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.layers import auxiliary
from transformer_jax.layers.dropout import Key
from transformer_jax.layers.experts.balancing import ROUTING, Routing
from transformer_jax.tasks.base import Batch, Loss, Task
from transformer_jax.utils.flax import nnx

Counts = Float[Array, "2"]
"""The weight of a batch's loss, and the tokens that its layers routed."""


def real_rows(batch: Batch) -> Bool[Array, "rows"]:
    """A row of zeros is padding, also in a batch that has no segment ids."""
    return jnp.stack([(x != 0).reshape(len(x), -1).any(axis=1) for x in batch.values()]).any(axis=0)


def counts(task: Task, model: nnx.Module, batch: Batch, dropout_key: Key) -> Counts:
    """They follow from the batch alone, so the compiler drops the model's pass."""
    with auxiliary.collect(real_rows(batch)) as added:
        weight = task.loss(model, batch, dropout_key).weight
    return jnp.stack([weight, added[ROUTING].tokens if ROUTING in added else 0])


def balanced(loss: Loss, routing: Routing | None, factor: float, whole: Counts | None) -> Loss:
    """The loss with `factor` times the mean balancing loss of a routed token added.

    A loss is later divided by its weight, which may count examples, or only the tokens of answers.
    So the routing's sums are scaled to that weight. For a microbatch, `whole` has the counts of
    the whole batch.
    """
    if routing is None:
        return loss
    weight, tokens = (loss.weight, routing.tokens) if whole is None else whole
    scale = weight / jnp.maximum(tokens, 1)
    metrics = {"balancing_loss": scale * routing.imbalance}
    metrics |= {f"expert_load/{n}": load for n, load in enumerate(scale * routing.loads)}
    objective = loss.objective + factor * metrics["balancing_loss"]
    return loss._replace(objective=objective, metrics={**loss.metrics, **metrics})
