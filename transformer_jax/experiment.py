"""A config joined with its data: all that the trainer, or a user's own loop, needs."""

import functools
import os
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.config import Config
from transformer_jax.data.batches import stream
from transformer_jax.data.examples import Arrays
from transformer_jax.errors import UserError
from transformer_jax.hardware import Compute
from transformer_jax.layers.dropout import Key
from transformer_jax.models.blueprint import Blueprint, weights_of
from transformer_jax.tasks.base import Batch, Loss, Task, find_task
from transformer_jax.training import cluster
from transformer_jax.training.checkpoints import Progress, Saver
from transformer_jax.training.optimizer import make_optimizer
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.training.step import Trainer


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


class Experiment:
    def __init__(self, config: Config, saved: RunFolder | None = None) -> None:
        self.config = config
        prepare = find_task(config.task).prepare
        self.task, self.data = prepare(config, config.train.batch, config.train.seed, saved)
        self.tokenizer = self.task.tokenizer
        self.steps = config.train.length(self.data.batches.per_epoch)

    def trainer(self, mesh: Mesh) -> Trainer:
        compute = self.config.how_to_compute(training=True)
        return make_trainer(self.config, self.task, self.steps, mesh, compute)

    def model(self, mesh: Mesh | None = None) -> Any:
        """The untrained model that the trainer would start from. On a mesh, it is sharded."""
        compute = self.config.how_to_compute(training=True)
        blueprint = Blueprint(functools.partial(self.task.build, compute=compute))
        places = mesh and {name: x.sharding for name, x in blueprint.placed(mesh).items()}
        create = jax.jit(blueprint.initial, out_shardings=places)
        return blueprint.merge(create(self.config.train.seed))

    def optimizer(self) -> optax.GradientTransformation:
        return make_optimizer(self.config.optimizer, self.steps)

    def batches(self, multiple: int = 1) -> Iterator[Arrays]:
        """The trainer's batches, with rows of padding up to a multiple, such as of the devices."""
        batches = self.data.batches
        return stream(batches, 0, self.steps, lambda rows: np.arange(rows + -rows % multiple))

    def loss(self, model: Any, batch: Batch, dropout_key: Key = None) -> Loss:
        return self.task.loss(model, batch, dropout_key, self.config.train.label_smoothing)

    def save(self, model: Any, out: str | os.PathLike[str]) -> None:
        """Writes a model's weights into a new folder that `load` opens."""
        folder, files = RunFolder(out), self.task.files(self.data)
        settings = self.config.overridden({"train.average": 0}).model_dump()

        def begin() -> None:
            if folder.settings() is not None:
                raise UserError(f"{folder} already holds a run. Choose another folder.")
            folder.check_free(files)
            folder.begin(settings, files, self.data.fingerprints)

        cluster.on_first_host(begin)
        saver = Saver(folder)
        saver.save({"weights": weights_of(model)}, Progress(step=self.steps, steps=self.steps))
        saver.close()
