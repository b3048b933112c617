"""The loss over a whole split, on all devices."""

import math
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.data.pipeline.batches import Batches, peek, stream
from transformer_jax.models.blueprint import Blueprint, Weights
from transformer_jax.tasks.base import Batch, Loss, Task
from transformer_jax.training.metrics import add_sums
from transformer_jax.training.step import over_microbatches

MICROBATCH_TOKENS = 16_384
"""The most tokens that one device scores at one time."""


def padded_rows(mesh: sharding.AnyMesh, rows: int, microbatches: int) -> int:
    """Rounds a number of rows up, so that each microbatch divides evenly among the devices."""
    return rows + -rows % (sharding.shards(mesh, "batch") * microbatches)


def sharded_batches(
    batches: Batches, first: int, stop: int, mesh: Mesh, microbatches: int
) -> Iterator[Batch]:
    """Yields the batches from `first` to `stop`, sharded. Each host reads only its own rows."""

    def local_rows(rows: int) -> np.ndarray:
        return sharding.local_rows(mesh, padded_rows(mesh, rows, microbatches))

    return (sharding.shard_batch(mesh, batch) for batch in stream(batches, first, stop, local_rows))


class Evaluator:
    """Computes the loss over a split.

    It cuts each batch into at least `microbatches` microbatches, and into more if the batch is
    large.
    """

    def __init__(self, task: Task, blueprint: Blueprint, mesh: Mesh, microbatches: int = 1) -> None:
        def loss(weights: Weights, batch: Batch, microbatches: int) -> Loss:
            model = blueprint.merge(weights)
            return Loss(
                *over_microbatches(
                    lambda microbatch, _: task.loss(model, microbatch), batch, microbatches
                )
            )

        replicated = sharding.sharding(mesh)
        self._loss = jax.jit(
            sharding.on_mesh(mesh, loss), out_shardings=replicated, static_argnums=2
        )
        self._task, self._mesh, self._microbatches = task, mesh, microbatches

    def sums(self, weights: Weights, batches: Batches) -> tuple[float, float, dict[str, float]]:
        """The loss, its weight and the task's metrics, each summed over one epoch."""
        total = weight = 0.0
        task_metrics: dict[str, float] = {}
        rows, largest = peek(batches)
        rows = math.ceil(rows / sharding.shards(self._mesh, "batch"))
        tokens = MICROBATCH_TOKENS * sharding.shards(self._mesh, "length")
        rows_at_once = max(tokens // self._task.work(largest).tokens, 1)
        microbatches = max(min(self._microbatches, rows), math.ceil(rows / rows_at_once))
        for batch in sharded_batches(batches, 0, batches.per_epoch, self._mesh, microbatches):
            loss = jax.device_get(self._loss(weights, batch, microbatches))
            total, weight = total + float(loss.total), weight + float(loss.weight)
            task_metrics = add_sums(task_metrics, loss.metrics)
        return total, weight, task_metrics
