"""A config joined with its data: all that the trainer, or a user's own loop, needs."""

import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.config import Config
from transformer_jax.data.batches import stream
from transformer_jax.data.examples import Arrays
from transformer_jax.errors import UserError
from transformer_jax.fitting import make_trainer
from transformer_jax.layers.dropout import Key
from transformer_jax.models.blueprint import Weights, weights_of
from transformer_jax.origins import open_origin
from transformer_jax.tasks.base import Batch, Known, Loss, find_task
from transformer_jax.training import cluster
from transformer_jax.training.checkpoints import Progress, Saver
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.training.step import Trainer


class Experiment:
    """A config with its data, as `prepare` returns it."""

    def __init__(self, config: Config, resumed: Known | None = None) -> None:
        """`resumed` is from the run that goes on, which needs its `model.pretrained` no more."""
        self._origin, known = None, resumed
        if config.model.pretrained and not resumed:
            self._origin = open_origin(config.model.pretrained, config.task)
            known = Known(self._origin.tokenizer, self._origin.facts)
        prepare = find_task(config.task).prepare
        self.task, self.data = prepare(config, config.train.batch, config.train.seed, known)
        chosen = self.task.setup  # A task may fit settings, such as the context, to its data.
        self.config = config.replace(data=chosen.data, model=chosen.model, decode=chosen.decode)
        self.tokenizer = self.task.known.tokenizer
        self.steps = config.train.length(self.data.batches.per_epoch)

    def trainer(self, mesh: Mesh) -> Trainer:
        compute = self.config.how_to_compute(training=True)
        return make_trainer(self.config, self.task, self.steps, mesh, compute)

    def pretrained_weights(self, trainer: Trainer) -> Weights:
        """All but LoRA's, and a head's that the model lacks or has for other labels."""
        if self._origin is None:
            return {}
        same_labels = not self.task.labels or self.task.labels in self._origin.facts.values()
        shapes = {
            name: shape
            for name, shape in trainer.blueprint.placed(trainer.mesh).items()
            if ".lora_" not in name and (same_labels or ".labels." not in name)
        }
        return dict(self._origin.weights(shapes, new_head=True))

    def model(self, mesh: Mesh | None = None) -> Any:
        """The model that the trainer would start from: on one device, or sharded on a mesh."""
        trainer = self.trainer(mesh or sharding.make_mesh(devices=jax.local_devices()[:1]))
        weights = trainer.initial_state(self.pretrained_weights(trainer)).weights
        return trainer.blueprint.merge(weights if mesh else jax.device_put(jax.device_get(weights)))

    def optimizer(self) -> optax.GradientTransformation:
        """For a whole model. It leaves frozen weights as they are."""
        trainer = self.trainer(sharding.make_mesh())
        frozen = {name: name not in trainer.trained for name in trainer.blueprint.shapes}
        mask = trainer.blueprint.merge(frozen)
        return optax.selective_transform(trainer.optimizer, freeze_mask=mask)

    def batches(self, multiple: int = 1) -> Iterator[Arrays]:
        """The trainer's batches, with rows of padding up to a multiple, such as of the devices."""
        batches = self.data.batches
        return stream(batches, 0, self.steps, lambda rows: np.arange(rows + -rows % multiple))

    def loss(self, model: Any, batch: Batch, dropout_key: Key = None) -> Loss:
        """Summed over a batch. With a key, the model trains."""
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
