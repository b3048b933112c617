"""The training step: a pure function of the state and a batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from transformer_jax import sharding
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers import auxiliary
from transformer_jax.layers.dropout import Key, fold
from transformer_jax.layers.experts.balancing import ROUTING
from transformer_jax.layers.frozen_int8 import FrozenInt8Matrix
from transformer_jax.layers.parameters import Role
from transformer_jax.models.blueprint import Blueprint, Weights
from transformer_jax.tasks.base import REFERENCE, Batch, Loss, Task
from transformer_jax.tasks.text.distillation import distillation_loss
from transformer_jax.training import balancing
from transformer_jax.training.additions import NO_ADDITIONS, Additions
from transformer_jax.training.config import TrainConfig
from transformer_jax.training.optimizer import (
    OptimizerConfig,
    Phases,
    make_optimizer,
    make_schedule,
)
from transformer_jax.utils.flax import nnx

SCALE_PATIENCE = 500
"""float16's loss scale doubles after this many steps without an overflow."""


class TrainState(NamedTuple):
    """The arrays that a step updates. The field names are the keys in a checkpoint."""

    step: Int[Array, ""]
    weights: Weights
    average: Weights | None
    """The exponential moving average (EMA) of the weights that a checkpoint holds, if
    `train.average` asks for one."""
    optimizer: Any
    loss_scale: Float[Array, ""]
    calm_steps: Int[Array, ""]
    """The number of float16 steps since the loss scale last changed."""

    @property
    def eval_weights(self) -> Weights:
        """The weights that are validated and loaded: the EMA if there is one."""
        return self.weights | (self.average or {})


class StepMetrics(NamedTuple):
    """What one step reports to the host."""

    total: Float[Array, ""]
    """The loss, summed over the batch."""
    weight: Float[Array, ""]
    """The number of tokens or examples in that sum."""
    tokens: Int[Array, ""]
    gradient_norm: Float[Array, ""]
    learning_rate: Float[Array, ""]
    finite: Bool[Array, ""]
    """False once the run has diverged."""
    task_metrics: Mapping[str, Float[Array, ""]]
    """The task's `Loss.metrics`, summed over the batch."""


def training_loss(
    task: Task,
    model: nnx.Module,
    batch: Batch,
    dropout_key: Key,
    label_smoothing: float,
    counts: balancing.Counts | None = None,
) -> Loss:
    """The task's loss, with any auxiliary losses of the blocks in its objective and its metrics.

    For a microbatch of a mixture of experts, `counts` are the whole batch's.
    """
    has_experts = task.setup.model.experts > 0
    loss_of = functools.partial(distillation_loss, task) if task.teacher else task.loss
    with auxiliary.collect(balancing.real_rows(batch) if has_experts else None) as added:
        loss = loss_of(model, batch, dropout_key, label_smoothing)
    loss = balancing.balanced(loss, added.pop(ROUTING, None), task.setup.model.balancing, counts)
    objective = loss.objective + sum(added.values())
    return loss._replace(objective=objective, metrics={**loss.metrics, **added})


def over_microbatches(
    function: Callable[[Batch, Array], Any], batch: Batch, microbatches: int
) -> Any:
    """Sums `function(microbatch, index)` over a batch, in the memory of one microbatch."""
    if microbatches == 1:
        return function(batch, jnp.int32(0))

    def add(total: Any, index: Array) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, of_microbatch(index)), None

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def of_microbatch(index: Array) -> Any:
        # A microbatch takes every n-th row, so no row has to move to another device.
        rows = jax.tree.map(lambda x: x.reshape(-1, microbatches, *x.shape[1:])[:, index], batch)
        return function(jax.tree.map(lambda x: sharding.constrain(x, "batch"), rows), index)

    shapes = jax.eval_shape(of_microbatch, jnp.int32(0))
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return jax.lax.scan(add, zeros, jnp.arange(microbatches))[0]


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The pure functions of a run, and the shardings of their arrays."""

    task: Task
    blueprint: Blueprint
    config: TrainConfig
    optimizer_config: OptimizerConfig
    steps: int
    mesh: sharding.AnyMesh
    compute: Compute = DEFAULT
    deterministic: bool = False
    additions: Additions = NO_ADDITIONS

    @property
    def scale_loss(self) -> bool:
        return bool(self.compute.dtype == jnp.float16)

    @property
    def compiler_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if self.deterministic else {}
        if self.compute.backend == "gpu":
            # cuBLAS is as fast on matmuls this large, and saves minutes of autotuning.
            options["xla_gpu_enable_triton_gemm"] = False
            # Merging matmuls that share an operand costs copies, and gains nothing at this size.
            options["xla_gpu_dot_merger_threshold_mb"] = 0
        elif self.compute.arithmetic:  # XLA would skip the roundings that imitate a GPU.
            options["xla_allow_excess_precision"] = False
        return options

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return self._optimizer_for(self.steps)

    def _optimizer_for(self, length: int | Phases) -> Any:
        if self.additions.optimizer is not None:
            schedule = make_schedule(self.optimizer_config, length)
            return self.additions.make_optimizer(schedule, self.steps)
        roles, axes = self.blueprint.roles, self.blueprint.axes
        return make_optimizer(self.optimizer_config, length, self.compute, roles, axes)

    @functools.cached_property
    def trained(self) -> list[str]:
        """The names of the weights that have gradients and optimizer state."""
        frozen = self.config.frozen(list(self.blueprint.shapes)) | self.frozen
        trained = [name for name in self.blueprint.trainable if name not in frozen]
        if not trained:
            raise UserError(
                f"train.freeze={self.config.freeze} leaves nothing to train. Narrow it."
            )
        return trained

    @functools.cached_property
    def frozen(self) -> set[str]:
        """The names of the weights that stay another model's, and that no checkpoint holds."""
        setup = self.task.setup
        has_base = (
            setup.model.pretrained and setup.model.lora_rank and setup.tuning.frozen_precision
        )
        return {
            name
            for name, role in self.blueprint.roles.items()
            if name.startswith(REFERENCE) or (has_base and not role & (Role.LORA | Role.HEAD))
        }

    def held(self, name: str, weight: Any) -> Any:
        """A frozen weight in the type that `tuning.frozen_precision` gives it."""
        role, precision = self.blueprint.roles[name], self.task.setup.tuning.frozen_precision
        if isinstance(weight, FrozenInt8Matrix):
            return weight
        if not role.is_quantised:
            return weight.astype(jnp.float32)
        in_block = Role.BLOCK_MATRIX in role
        if precision == "int8":
            if self.compute.scan:
                raise UserError("compute.scan cannot stack tuning.frozen_precision=int8. Drop one.")
            if in_block:
                return FrozenInt8Matrix.rounded(weight, self.compute)
            return weight.astype(jnp.bfloat16)
        if precision in (None, "auto") or (self.task.teacher and name.startswith(REFERENCE)):
            # Each product rounds a block's matrix to this type anyway.
            return weight.astype(self.compute.dtype if in_block else jnp.float32)
        return weight.astype(precision)

    def without_frozen(self, state: TrainState) -> TrainState:
        """What a checkpoint holds of a state."""
        return state._replace(weights=self._unfrozen(state.weights))

    def _unfrozen(self, weights: Weights) -> Weights:
        return {name: x for name, x in weights.items() if name not in self.frozen}

    @property
    def trained_shapes(self) -> dict[str, Any]:
        return self._trained(self.blueprint.shapes)

    def _trained(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self.trained}

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The state's shapes and shardings.

        A weight's EMA and optimizer state share its sharding, where they have its shape.
        """
        weights = self.blueprint.sharded_shapes(self.mesh)

        def with_sharding(path: Any, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            named = (weights.get(getattr(part, "key", "")) for part in path)
            owner = next((w for w in named if w is not None and w.shape == x.shape), None)
            named_sharding = sharding.sharding(self.mesh) if owner is None else owner.sharding
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=named_sharding)

        shapes = jax.eval_shape(self._state_for, self.blueprint.shapes)
        return TrainState(*jax.tree.map_with_path(with_sharding, shapes))

    @property
    def shardings(self) -> TrainState:
        return TrainState(*jax.tree.map(lambda x: x.sharding, self.abstract_state))

    def _state_for(self, weights: Weights) -> TrainState:
        weights = weights | {name: self.held(name, weights[name]) for name in sorted(self.frozen)}
        ema = self._unfrozen(weights) if self.config.average else None
        zero = jnp.zeros((), jnp.int32)
        # The loss is a sum over tokens, so its gradients start out as large as float16 needs.
        optimizer = self.optimizer.init(self._trained(weights))
        return TrainState(zero, weights, ema, optimizer, jnp.float32(1), zero)

    def initial_state(self, pretrained: Weights | None = None) -> TrainState:
        """The state at step 0. `pretrained` replaces random weights, and its memory is donated."""

        def create(seed: Array, pretrained: Weights) -> TrainState:
            return self._state_for(self.blueprint.initial(seed) | pretrained)

        compiled = jax.jit(create, out_shardings=self.shardings, donate_argnums=1)
        return TrainState(*compiled(self.config.seed, pretrained or {}))

    @functools.cached_property
    def train_step(self) -> Any:
        """The jitted `(state, batch) -> (state, metrics)`. It donates the state's memory.

        A third argument, of `Phases`, takes the place of `self.steps` without a new compilation.
        """
        return jax.jit(
            sharding.on_mesh(self.mesh, self._train_step),
            out_shardings=(self.shardings, sharding.sharding(self.mesh)),
            donate_argnums=0,
            compiler_options=self.compiler_options or None,
        )

    def _train_step(
        self, state: TrainState, batch: Batch, phases: Phases | None = None
    ) -> tuple[TrainState, StepMetrics]:
        length = phases or self.steps
        key = fold(jnp.array([self.config.seed, 0], jnp.uint32), state.step)
        scale = state.loss_scale if self.scale_loss else 1.0
        counts, smoothing = self._routing_counts(state, batch, key), self.config.label_smoothing

        def objective(weights: Weights, microbatch: Batch, key: Array) -> tuple[Array, Loss]:
            model = self.blueprint.merge(state.weights | weights)
            loss = training_loss(self.task, model, microbatch, key, smoothing, counts)
            loss = self.additions.added_to(loss, model, microbatch, key)
            return loss.objective * scale, loss

        def gradient(microbatch: Batch, index: Array) -> tuple[Weights, Loss]:
            summed_gradients, loss = jax.grad(objective, has_aux=True)(
                self._trained(state.weights), microbatch, fold(key, index)
            )
            return {
                n: sharding.constrain(x, *self.blueprint.axes[n])
                for n, x in summed_gradients.items()
            }, loss

        summed_gradients, loss = over_microbatches(gradient, batch, self.config.microbatches)
        normaliser = 1 / (jnp.where(loss.weight > 0, loss.weight, 1) * scale)
        gradients = jax.tree.map(lambda x: x * normaliser, summed_gradients)
        norm = optax.tree.norm(gradients)
        new = self._update(state, gradients, length, loss.objective * scale * normaliser)
        finite = jnp.isfinite(norm)
        if self.scale_loss:
            new = _rescaled(state, new, overflowed=~finite)
            finite = new.loss_scale > 2**-24
        learning_rate = make_schedule(self.optimizer_config, length)(state.step)
        finite &= jnp.isfinite(loss.total)
        metrics = StepMetrics(
            loss.total,
            loss.weight,
            self.task.tokens(batch),
            norm,
            learning_rate,
            finite,
            loss.metrics,
        )
        return new._replace(step=state.step + 1), metrics

    def _routing_counts(self, state: TrainState, batch: Batch, key: Array) -> Array | None:
        """What each microbatch must know of the whole batch, to weigh its balancing loss."""
        if self.config.microbatches == 1 or not self.task.setup.model.experts:
            return None
        model = self.blueprint.merge(state.weights)

        def counts(microbatch: Batch, index: Array) -> Array:
            return balancing.counts(self.task, model, microbatch, fold(key, index))

        return jnp.asarray(over_microbatches(counts, batch, self.config.microbatches))

    def _update(
        self, state: TrainState, gradients: Weights, length: int | Phases, mean_loss: Array
    ) -> TrainState:
        """Some of Optax's optimizers read the loss, which they call `value`."""
        trained = self._trained(state.weights)
        updates, optimizer = self._optimizer_for(length).update(
            gradients, state.optimizer, trained, value=mean_loss
        )
        weights, ema = state.weights | optax.apply_updates(trained, updates), state.average
        if ema is not None:
            # The decay starts low, so that the EMA soon forgets the random initial weights.
            decay = jnp.minimum(self.config.average, state.step / (state.step + 9))
            ema = optax.incremental_update(self._unfrozen(weights), ema, 1 - decay)
        return state._replace(weights=weights, average=ema, optimizer=optimizer)


def _rescaled(old: TrainState, new: TrainState, overflowed: Array) -> TrainState:
    """Dynamic loss scaling for float16.

    An overflow undoes the update and halves the scale, and SCALE_PATIENCE steps without one double
    it.
    """
    state = jax.tree.map(lambda a, b: jnp.where(overflowed, a, b), old, new)
    calm_steps = jnp.where(overflowed, 0, old.calm_steps + 1)
    factor = jnp.where(overflowed, 0.5, jnp.where(calm_steps == SCALE_PATIENCE, 2.0, 1.0))
    return TrainState(*state)._replace(
        loss_scale=old.loss_scale * factor, calm_steps=calm_steps % SCALE_PATIENCE
    )
