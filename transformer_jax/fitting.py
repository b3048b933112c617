"""Makes a trainer whose step fits the device's memory."""

import functools
import logging

import jax
import jax.numpy as jnp
import numpy as np

from transformer_jax import sharding
from transformer_jax.config import Config
from transformer_jax.data.batches import Batches, peek
from transformer_jax.hardware import Compute
from transformer_jax.models.blueprint import Blueprint
from transformer_jax.tasks.base import Task
from transformer_jax.training import memory
from transformer_jax.training.step import Trainer

log = logging.getLogger(__name__)


def make_trainer(
    config: Config, task: Task, steps: int, mesh: sharding.AnyMesh, compute: Compute
) -> Trainer:
    return Trainer(
        task,
        Blueprint(functools.partial(task.build, compute=compute)),
        config.train,
        config.optimizer,
        steps,
        mesh,
        scale_loss=compute.dtype == jnp.float16,
        deterministic=config.compute.deterministic,
    )


def fitted_trainer(config: Config, task: Task, batches: Batches, steps: int) -> Trainer:
    compute = config.how_to_compute(training=True)
    trainer = make_trainer(config, task, steps, sharding.make_mesh(config.mesh), compute)
    rows, batch = peek(batches)
    memory.check_fits(memory.estimate(trainer, compute, batch, rows))
    # Tracing finds what remains, such as a kernel that cannot serve, and compiles nothing.
    if compute.attention != "auto":
        jax.eval_shape(task.loss, trainer.blueprint.abstract, batch, np.zeros(2, "uint32"))
    log.info(
        "Training %s parameters for %s steps (%.3g passes) in %s on %d device(s): %s.",
        f"{sum(trainer.blueprint.shapes[name].size for name in trainer.trained):,}",
        f"{trainer.steps:,}",
        trainer.steps / batches.per_epoch,
        compute.dtype.__name__,
        jax.device_count(),
        jax.devices()[0].device_kind,
    )
    return trainer
