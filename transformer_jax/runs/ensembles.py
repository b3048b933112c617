"""Loaded models that work together: the members of an ensemble, or a model and its draft."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.data.pipeline.batches import Batches
from transformer_jax.errors import UserError
from transformer_jax.models.ensemble import Ensemble
from transformer_jax.tasks.base import Batch, Task
from transformer_jax.tasks.text.language_model import LanguageModelling
from transformer_jax.tasks.text.translation import Translation
from transformer_jax.training.evaluation import sharded_batches


def check_compatible(purpose: str, tasks: Sequence[tuple[str, Task]]) -> None:
    """Refuses models, each given with its path, that cannot read one another's ids."""
    first_path, first = tasks[0]
    for path, task in tasks:
        if not isinstance(task, LanguageModelling | Translation):
            raise UserError(
                f"{purpose} needs models that turn text into text, and {path} does {task.name}."
            )
        if task.body != first.body:
            raise UserError(
                f"{purpose} needs models of one kind. {first_path} is a model for {first.name}, "
                f"and {path} for {task.name}."
            )
        if task.vocabulary != first.vocabulary or not task.tokenizer.has_tokens_of(first.tokenizer):
            raise UserError(
                f"{purpose} needs one vocabulary, and {first_path} and {path} have different "
                f"tokenizers. Train the second with data.tokenizer={first_path}."
            )


def mean_loss(task: Any, model: Ensemble, mesh: Mesh, batches: Batches) -> tuple[float, float]:
    """The cross-entropy of an ensemble's mean probabilities, and the number of tokens."""

    @jax.jit
    def sums(model: Ensemble, batch: Batch) -> Any:
        def at_position(column: tuple[jax.Array, jax.Array]) -> jax.Array:
            return jnp.take_along_axis(model.logits(column[0]), column[1][:, None], axis=1)[:, 0]

        hidden = jnp.concatenate([task.hidden(x, batch, None) for x in model.members], axis=-1)
        logprobs = jax.lax.map(at_position, (hidden.swapaxes(0, 1), batch["targets"].T)).T
        weights = batch["weights"]
        return sharding.constrain(jnp.stack([-(logprobs * weights).sum(), weights.sum()]))

    total = weight = 0.0
    for batch in sharded_batches(batches, 0, batches.per_epoch, mesh, 1):
        with jax.set_mesh(mesh):
            loss, count = sums(model, batch).tolist()
        total, weight = total + loss, weight + count
    return total / (weight or 1), weight
