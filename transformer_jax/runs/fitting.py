"""Chooses the mesh, the microbatches and the recomputation: the fastest that fit the device."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

from transformer_jax import sharding
from transformer_jax.config.schema import Config
from transformer_jax.data.pipeline.batches import Batches, peek
from transformer_jax.errors import UserError
from transformer_jax.hardware import devices
from transformer_jax.hardware.compute import Compute, Remat
from transformer_jax.hardware.devices import Device
from transformer_jax.models.blueprint import Blueprint
from transformer_jax.models.cost import Work
from transformer_jax.models.splitting import check_splits
from transformer_jax.sharding import MeshConfig
from transformer_jax.tasks.base import Task
from transformer_jax.training import memory
from transformer_jax.training.additions import NO_ADDITIONS, Additions
from transformer_jax.training.memory import Memory
from transformer_jax.training.step import Trainer

log = logging.getLogger(__name__)

RECOMPUTED: dict[Remat, float] = {False: 0.0, "feed_forward": 0.14, True: 0.3}
"""The arithmetic that each policy adds to a usual model's step, as a share."""
STATE_SHARE = 0.4
"""`mesh.fsdp=auto` spreads the weights, gradients and optimizer until they take this much."""
HEADROOM = 0.95
"""The share of the memory that a step may plan to use, given the error of the formulas."""
UNKNOWN_RATES = {"teraflops": 100, "bandwidth_gb": 1000, "link_gb": 50}
"""Typical rates, to rank the choices for a device that is not in the table."""


def make_trainer(
    config: Config,
    task: Task,
    steps: int,
    mesh: sharding.AnyMesh,
    compute: Compute,
    additions: Additions = NO_ADDITIONS,
) -> Trainer:
    return Trainer(
        task,
        Blueprint(functools.partial(task.build_for_training, compute=compute)),
        config.train,
        config.optimizer,
        steps,
        mesh,
        compute,
        deterministic=config.compute.deterministic,
        additions=additions,
    )


class Fit(NamedTuple):
    """One way to run a step, with its cost by formula."""

    mesh: MeshConfig
    microbatches: int
    remat: Remat
    memory: Memory
    seconds: float
    fits: bool

    @property
    def settings(self) -> dict[str, object]:
        return {
            "mesh.fsdp": self.mesh.fsdp,
            "train.accumulate": self.microbatches,
            "compute.remat": self.remat,
        }


@dataclasses.dataclass(frozen=True)
class Fitter:
    """A step's work, and the devices that it has to fit."""

    config: Config
    task: Task
    compute: Compute
    work: Work
    rows: int
    device_count: int
    capacity: int
    """One device's bytes."""
    additions: Additions = NO_ADDITIONS
    steps: int = 1
    """The run's length, which an optimizer from Python may need."""

    def best(self) -> Fit:
        """The fastest choice that fits, or where none does, the smallest."""
        config, mesh_config = self.config, self._mesh()
        mesh = sharding.abstract_mesh(mesh_config, self.device_count)
        local_rows = math.ceil(self.rows / sharding.shards(mesh, "batch"))
        counts = {math.ceil(local_rows / rows) for rows in range(1, local_rows + 1)}
        policies = RECOMPUTED if config.compute.remat == "auto" else [config.compute.remat]
        state = self._state(mesh_config)
        fits = [
            self._fit(mesh_config, state, count, math.ceil(local_rows / count), remat)
            for count in (
                counts if config.train.accumulate == "auto" else [config.train.accumulate]
            )
            for remat in policies
        ]
        if fitting := [fit for fit in fits if fit.fits]:
            return min(fitting, key=lambda fit: fit.seconds)
        return min(fits, key=lambda fit: sum(fit.memory))

    def trainer(self, fit: Fit, steps: int, mesh: sharding.AnyMesh) -> Trainer:
        train = self.config.train.replace(accumulate=fit.microbatches)
        compute = dataclasses.replace(self.compute, remat=fit.remat)
        return make_trainer(
            self.config.replace(train=train), self.task, steps, mesh, compute, self.additions
        )

    def advice(self) -> str:
        """A sentence that names the smallest change with which the step would fit."""
        automatic: dict[str, object] = {"train.accumulate": "auto", "compute.remat": "auto"}
        spread = automatic | {"mesh.fsdp": "auto", "mesh.data": None}
        trials = [(self.device_count, automatic)]
        if self.compute.backend != "cpu":
            trials += [(self.device_count, spread)]
            trials += [(self.device_count, spread | {"mesh.context": n}) for n in self._contexts()]
            trials += [(self.device_count * 2**n, spread) for n in range(1, 11)]
        for count, changes in trials:
            config = self.config.overridden(changes)
            if (fit := dataclasses.replace(self, config=config, device_count=count).best()).fits:
                chosen = {k: v for k, v in changes.items() if k == "mesh.context"} | fit.settings
                settings = " ".join(f"{k}={str(v).lower()}" for k, v in chosen.items())
                where = "" if count == self.device_count else f" on {count} devices"
                return f"It would fit{where} with {settings}."
        return "Lower model.context, model.width or model.layers, or raise mesh.tensor."

    def _contexts(self) -> Iterator[int]:
        """The larger values of `mesh.context` that the model and the devices allow."""
        mesh = self.config.mesh.replace(data=None, fsdp=1)
        for size in range(mesh.context + 1, self.config.model.heads + 1):
            with contextlib.suppress(UserError):
                sizes = mesh.replace(context=size).sizes(self.device_count)
                check_splits(self.config.model, self.task.body, sizes, training=True)
                yield size

    @functools.cached_property
    def _abstract_trainer(self) -> Trainer:
        return make_trainer(
            self.config,
            self.task,
            self.steps,
            sharding.abstract_mesh(MeshConfig(), 1),
            self.compute,
            self.additions,
        )

    @functools.cached_property
    def _state(self) -> Callable[[MeshConfig], Memory]:
        @functools.cache
        def on(mesh_config: MeshConfig) -> Memory:
            mesh = sharding.abstract_mesh(mesh_config, self.device_count)
            return memory.of_state(dataclasses.replace(self._abstract_trainer, mesh=mesh))

        return on

    @functools.cached_property
    def _frozen_share(self) -> float:
        """Of the weights' bytes."""
        trainer = self._abstract_trainer
        weights = trainer.abstract_state.weights
        frozen = [weights[name] for name in trainer.frozen]
        return memory.bytes_on_a_device(frozen) / memory.bytes_on_a_device(weights)

    def _mesh(self) -> MeshConfig:
        mesh = self.config.mesh
        if mesh.fsdp != "auto" or mesh.data or self.compute.backend == "cpu":
            return mesh.replace(fsdp=mesh.sizes(self.device_count)["fsdp"])
        left = mesh.sizes(self.device_count)["data"]
        most = math.gcd(left, self.config.model.width // mesh.context)
        whole = sum(self._state(mesh.replace(fsdp=1)))
        sizes = (n for n in range(1, most) if most % n == 0)
        enough = (n for n in sizes if whole / n <= STATE_SHARE * self.capacity)
        return mesh.replace(fsdp=next(itertools.chain(enough, [most])))

    def _fit(
        self, mesh_config: MeshConfig, state: Memory, count: int, rows: int, remat: Remat
    ) -> Fit:
        mesh = sharding.abstract_mesh(mesh_config, self.device_count)
        compute = dataclasses.replace(self.compute, remat=remat)
        # The matrices have a 16-bit copy, which stays gathered until the backward pass.
        gathered = 1 if compute.scan or remat is True else sharding.shards(mesh, "embed")
        frozen = int(state.weights * self._frozen_share)  # These are held in their type already.
        copy = (
            (state.weights - frozen) * gathered // 2
            if compute.dtype != np.float32
            else (state.weights - frozen) * compute.scan
        )
        copy += frozen * (gathered if gathered > 1 else compute.scan)
        needed = state._replace(
            gradients=state.gradients * (1 + compute.scan) + copy,
            activations=memory.of_activations(self.work, rows, compute, mesh),
        )
        seconds = self._seconds(mesh, state, count, rows, remat)
        return Fit(
            mesh_config, count, remat, needed, seconds, sum(needed) <= HEADROOM * self.capacity
        )

    def _seconds(
        self, mesh: sharding.AnyMesh, state: Memory, count: int, rows: int, remat: Remat
    ) -> float:
        """A step's time, as the sum of its arithmetic, memory traffic and communication."""
        device: Device = self.compute.device
        device = device if device.teraflops else device._replace(**UNKNOWN_RATES)  # type: ignore[arg-type]
        axes = "hidden", "length", "embed", "batch"
        tensor, context, spread, batch = (sharding.shards(mesh, axis) for axis in axes)
        rate = 0.65e12 * device.teraflops / (6 if self.compute.dtype == np.float32 else 1)
        # A product of few rows is slower: about 500 tokens' worth of time is lost.
        busy_rows = rows + 500 / self.work.tokens
        arithmetic = busy_rows * self.work.flops() * (1 + RECOMPUTED[remat]) / (tensor * context)
        activations = rows * dataclasses.replace(self.work, documents=0).activation_bytes(
            dataclasses.replace(self.compute, remat=False), tensor
        )
        moved = count * (3 * activations / context + 2 * state.weights) + 2 * sum(state)
        sent = count * (2 * state.weights * (spread - 1) + rows * self._tokens_sent(mesh, remat))
        sent += 2 * state.gradients * (batch > mesh.shape["fsdp"])
        return (
            count * arithmetic / rate
            + moved / (0.85e9 * device.bandwidth_gb)
            + sent / (0.8e9 * device.link_gb)
        )

    def _tokens_sent(self, mesh: sharding.AnyMesh, remat: Remat) -> float:
        """The bytes that a device sends for one row, to attend and to reach the experts."""
        model, context = self.config.model, sharding.shards(mesh, "length")
        features = 2 * (model.heads + model.num_kv_heads) * model.head_dim * (1 - 1 / context)
        features += 2 * model.width * (mesh.shape.get("expert", 1) - 1)
        tokens = sum(one.layers * one.length for one in self.work.passes) / context
        size = np.dtype(self.compute.activation_dtype).itemsize
        return (3 if remat is True else 2) * tokens * features * size


def fitted_trainer(
    config: Config, task: Task, batches: Batches, steps: int, additions: Additions = NO_ADDITIONS
) -> Trainer:
    """The trainer for this machine's devices. It refuses a run that cannot fit them."""
    compute, (rows, batch) = config.how_to_compute(training=True), peek(batches)
    capacity = devices.running_memory()
    fitter = Fitter(
        config,
        task,
        compute,
        task.work(batch),
        rows,
        jax.device_count(),
        capacity,
        additions,
        steps,
    )
    fit = fitter.best()
    # Activations count by half, since their formula must never refuse a run that would fit.
    if fit.memory.weights + fit.memory.optimizer + fit.memory.activations // 2 > capacity:
        parts = ", ".join(
            f"{name} {size / 1e9:,.1f}" for name, size in fit.memory._asdict().items()
        )
        raise UserError(
            f"This run needs about {sum(fit.memory) / 1e9:,.1f} GB on each device ({parts}), and "
            f"one has {capacity / 1e9:,.1f} GB. {fitter.advice()}"
        )
    trainer = fitter.trainer(fit, steps, sharding.make_mesh(fit.mesh))
    if compute.attention != "auto":  # Tracing raises early if the chosen kernel does not apply.
        jax.eval_shape(task.loss, trainer.blueprint.abstract, batch, np.zeros(2, "uint32"))
    length = f"{steps:,} steps ({steps / batches.per_epoch:.3g} passes)"
    log.info(
        "Training %s parameters for %s in %s on %d device(s): %s.",
        f"{sum(trainer.blueprint.shapes[name].size for name in trainer.trained):,}",
        f"{config.train.minutes:g} minute(s)" if config.train.minutes else length,
        compute.dtype.__name__,
        jax.device_count(),
        jax.devices()[0].device_kind,
    )
    if (fit.mesh.fsdp, fit.microbatches, fit.remat) != (1, 1, False):
        log.info(
            "A step runs with %s.",
            ", ".join(f"{k}={str(v).lower()}" for k, v in fit.settings.items()),
        )
    return trainer
