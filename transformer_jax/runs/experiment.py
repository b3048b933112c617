"""A config joined with its data: all that the trainer, or a user's own loop, needs."""

import copy
import functools
import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.config import sizing
from transformer_jax.config.schema import PATH_SETTINGS, Config
from transformer_jax.data.pipeline import holdout
from transformer_jax.data.pipeline.batches import stream
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.errors import UserError, redact
from transformer_jax.hardware import devices
from transformer_jax.hardware.devices import Device
from transformer_jax.layers.dropout import Key
from transformer_jax.layers.parameters import Role
from transformer_jax.models.blueprint import Blueprint, Weights, weights_of
from transformer_jax.runs.fitting import make_trainer
from transformer_jax.runs.frozen_weights import FrozenWeights
from transformer_jax.runs.teacher import check_teacher, open_teacher, with_teachers_tokenizer
from transformer_jax.tasks.base import REFERENCE, Batch, Loss, TaskAssets, find_task
from transformer_jax.tasks.text.benchmarks import read_benchmarks
from transformer_jax.training import cluster
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.length import planned_steps
from transformer_jax.training.origins import open_origin
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.training.saver import Saver
from transformer_jax.training.step import Trainer, training_loss
from transformer_jax.utils import logs
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)


def without_secrets(config: Config) -> dict[str, Any]:
    """The config's sections as a run stores them, with no password or token in any address."""
    sections = config.model_dump()
    for section, name in (key.split(".") for key in PATH_SETTINGS):
        if sections[section][name]:
            sections[section][name] = redact(sections[section][name])
    for corpus in sections["data"]["corpora"].values():
        corpus |= {key: redact(corpus[key]) for key in ("train", "valid", "test") if corpus[key]}
    return sections


def sized(config: Config, device: Device, count: int) -> Config:
    """The config with the final choices of `model.size`, for its data and these devices."""
    machine = sizing.machine_of(device, count)
    final = config.sized(find_task(config.task).measure(config), machine)
    values = final.flat()
    keys = (k for k in config.provisional.split(",") if sizing.has_effect(k, values[k]))
    if chosen := " ".join(f"{k}={values[k]}" for k in keys):
        log.info("model.size=%s chose %s.", config.model.size, chosen)
    return final


class Experiment:
    """A config with its data, as `prepare` returns it.

    Attributes:
        config: The settings, with those that were chosen to suit the data.
        task: The `Task`.
        tokenizer: Its `Tokenizer`, if it reads text.
        steps: The run's length. Only `train` can time a run, so `train.minutes` does not set it.

    Example:
        width = experiment.config.model.width
    """

    def __init__(self, config: Config, resumed: TaskAssets | None = None) -> None:
        """`resumed` has the assets of a run being resumed, whose `model.pretrained` is not read."""
        self._origin, assets = None, resumed
        if config.model.pretrained and not resumed:
            self._origin = open_origin(config.model.pretrained, config.task)
            # A new run takes today's rules for data, whichever its starting model had.
            facts = self._origin.facts | {holdout.VERSION_FACT: holdout.VERSION}
            assets = TaskAssets(self._origin.tokenizer, facts)
        self._teacher = open_teacher(config)
        if self._teacher and not (assets or config.data.tokenizer):
            config, assets = with_teachers_tokenizer(config, self._teacher)
        if config.provisional:
            config = sized(config, devices.running(), jax.device_count())
            config.check_mesh(jax.device_count(), training=True)
        prepare = find_task(config.task).prepare
        self.task, self.data = prepare(config, config.train.batch, config.train.seed, assets)
        chosen = self.task.setup  # A task may fit settings, such as the context, to its data.
        self.config = config.replace(data=chosen.data, model=chosen.model, decode=chosen.decode)
        self.tokenizer = self.task.assets.tokenizer
        self.steps = planned_steps(config.train, self.task, self.data.batches)
        self.benchmarks = read_benchmarks(self.task, config.train.benchmarks)
        if self._teacher:
            check_teacher(self.task, self._teacher)
            self.task.teacher = self._teacher.task
        self.frozen: FrozenWeights

    def trainer(self, mesh: Mesh) -> Trainer:
        """A loop of your own differentiates the whole model, so LoRA's base stays in float32."""
        compute, task = self.config.how_to_compute(training=True), copy.copy(self.task)
        task.setup = task.setup.replace(tuning=task.setup.tuning.replace(frozen_precision=None))
        return make_trainer(self.config, task, self.steps, mesh, compute)

    def pretrained_weights(self, trainer: Trainer) -> Weights:
        """The weights of `model.pretrained`. LoRA, a missing head and new labels start afresh."""
        same_labels = not self._origin or self.task.has_labels_of(self._origin.facts)
        roles, new = trainer.blueprint.roles, Role.LORA if same_labels else Role.LORA | Role.LABELS
        shapes = trainer.blueprint.sharded_shapes(trainer.mesh)
        shapes = {
            n: x for n, x in shapes.items() if not (roles[n] & new or n.startswith(REFERENCE))
        }
        self.frozen = FrozenWeights(trainer)
        return self.frozen.start(
            self._origin, self._teacher.origin if self._teacher else None, shapes
        )

    def model(self, mesh: Mesh | None = None) -> Any:
        """The model that the trainer would start from: on one device, or sharded on a mesh.

        Example:
            model = experiment.model()
        """
        trainer = self.trainer(mesh or sharding.make_mesh(devices=jax.local_devices()[:1]))
        weights = trainer.initial_state(self.pretrained_weights(trainer)).weights
        return trainer.blueprint.merge(weights if mesh else jax.device_put(jax.device_get(weights)))

    def optimizer(self) -> optax.GradientTransformation:
        """The trainer's Optax optimizer, for the whole model. Frozen weights get no updates.

        Example:
            optimizer_state = experiment.optimizer().init(model)
        """
        trainer = self.trainer(sharding.make_mesh())
        frozen = {name: name not in trainer.trained for name in trainer.blueprint.shapes}
        mask = trainer.blueprint.merge(frozen)
        return optax.selective_transform(trainer.optimizer, freeze_mask=mask)

    def batches(self, multiple: int = 1) -> Iterator[Arrays]:
        """Yields the trainer's batches in order.

        Args:
            multiple: Each is padded to a multiple of this many rows, such as the number of devices.

        Example:
            batch = next(experiment.batches())
        """
        batches = self.data.batches
        return stream(batches, 0, self.steps, lambda rows: np.arange(rows + -rows % multiple))

    def loss(self, model: nnx.Module, batch: Batch, dropout_key: Key = None) -> Loss:
        """The loss summed over a batch, with its weight. Dropout is on if there is a key.

        Example:
            gradients = jax.grad(lambda model: experiment.loss(model, batch).objective)(model)
        """
        return training_loss(
            self.task, model, batch, dropout_key, self.config.train.label_smoothing
        )

    @logs.root_logger_preserved()
    def save(self, model: nnx.Module, out: str | os.PathLike[str]) -> None:
        """Writes a model's weights into a new folder that `load` opens.

        `load` builds the model from the config, so one with other weights or shapes is refused.

        Args:
            out: A new folder.

        Example:
            experiment.save(model, "runs/own-loop")
        """
        folder, files = RunFolder(out), self.task.files(self.data)
        weights = {n: x for n, x in weights_of(model).items() if not n.startswith(REFERENCE)}
        folder.check_path()
        self._check_shapes(weights)
        whole = {"train.average": 0, "tuning.frozen_precision": None}
        settings = without_secrets(self.config.overridden(whole))

        def begin() -> None:
            if folder.facts:
                raise UserError(f"{folder} already holds a run. Choose another folder.")
            folder.check_free(files)
            folder.begin(settings, files, {"fingerprints": self.data.fingerprints})

        cluster.on_first_host(begin)
        with Saver(folder, Progress()) as saver:
            saver.save({"weights": weights}, Progress(step=self.steps, steps=self.steps))

    def _check_shapes(self, weights: Weights) -> None:
        compute = self.config.how_to_compute(training=True)
        built = Blueprint(functools.partial(self.task.build, compute=compute)).shapes
        for name in sorted({*weights, *built}):
            actual, expected = (x[name].shape if name in x else "absent" for x in (weights, built))
            if actual != expected:
                raise UserError(
                    f"This model could not be loaded again: {name} is {actual} in it, and "
                    f"{expected} in the model that the config describes. Make the change through "
                    "model.* settings, or a task of your own. After pmap, save one device's copy."
                )
