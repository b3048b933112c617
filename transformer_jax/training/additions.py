"""What Python code adds to the training step: an Optax optimizer, and further losses."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from transformer_jax.errors import UserError
from transformer_jax.layers.dropout import fold
from transformer_jax.tasks.base import Batch, Loss
from transformer_jax.training.metrics import check_column

OwnOptimizer: TypeAlias = optax.GradientTransformation | Callable[..., optax.GradientTransformation]
AddedLoss = Callable[[Any, Batch, Array], Float[Array, ""]]
"""A function of the model, a batch and a random key. It returns a mean, as the logged loss is."""
PROBE_STEPS = 3
FIRST_KEY_INDEX = 2**30
"""Added losses fold indices from here into the dropout key. No layer of the model does."""


@dataclasses.dataclass(frozen=True)
class Additions:
    optimizer: OwnOptimizer | None = None
    losses: Mapping[str, AddedLoss] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        own = self.optimizer
        if not (own is None or callable(own) or isinstance(own, optax.GradientTransformation)):
            raise UserError(
                f"optimizer is a {type(own).__name__}. Give an Optax optimizer, or a function "
                "that makes one."
            )
        if not isinstance(self.losses, Mapping) or not all(map(callable, self.losses.values())):
            raise UserError('added_losses must map names to functions, as in {"l2": l2_penalty}.')
        for name in self.losses:
            check_column(name, "added_losses")

    @property
    def takes_steps(self) -> bool:
        return "steps" in self._parameters

    @property
    def follows_schedule(self) -> bool:
        """Whether the `optimizer.*` settings give the learning rate."""
        return self.optimizer is None or self._schedule_parameter is not None

    @property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.optimizer).parameters if callable(self.optimizer) else {}

    @property
    def _schedule_parameter(self) -> str | None:
        """The first parameter but `steps` that has no default, or else is named for the rate."""
        for name, parameter in self._parameters.items():
            is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            is_required = is_named and parameter.default is parameter.empty
            if name != "steps" and (is_required or name in ("schedule", "learning_rate")):
                return name
        return None

    def make_optimizer(self, schedule: optax.Schedule, steps: int) -> optax.GradientTransformation:
        made: Any = self.optimizer
        if callable(made):
            arguments: dict[str, Any] = {"steps": steps} if self.takes_steps else {}
            if name := self._schedule_parameter:
                arguments[name] = schedule
            made = made(**arguments)
        if not isinstance(made, optax.GradientTransformation):
            raise UserError(f"optimizer made a {type(made).__name__}, and no Optax optimizer.")
        return _storable(optax.with_extra_args_support(made))

    def added_to(self, loss: Loss, model: Any, batch: Batch, key: Array) -> Loss:
        """Each mean is weighted like the task's loss, so that microbatches add up to the batch."""
        sums = {}
        for index, (name, function) in enumerate(self.losses.items(), FIRST_KEY_INDEX):
            mean = jnp.asarray(function(model, batch, fold(key, index)), jnp.float32)
            if mean.shape:
                raise UserError(f"The added loss {name} has shape {mean.shape}. Return its mean.")
            if name in loss.metrics:
                raise UserError(f"The task logs {name} itself. Rename that added loss.")
            sums[name] = jnp.where(loss.weight > 0, mean * loss.weight, 0)
        objective = sum(sums.values(), loss.objective)
        return loss._replace(objective=objective, metrics={**loss.metrics, **sums})

    def record(self, shapes: Mapping[str, Any], steps: int) -> dict[str, Any]:
        """What a checkpoint keeps, since it holds no code. `shapes` has the trained weights'."""
        found: dict[str, Any] = {"losses": list(self.losses)} if self.losses else {}
        if self.optimizer is not None:
            found["optimizer"] = {"steps": steps, "updates": self._probe(shapes, steps)}
        return found

    def check(self, record: Mapping[str, Any], shapes: Mapping[str, Any], run: str) -> None:
        """Refuses to go on with a run that was trained with other additions."""
        if (before := record.get("losses", [])) != list(self.losses):
            raise UserError(
                f"{run} was trained with the added losses [{', '.join(before)}], and is now given "
                f"[{', '.join(self.losses)}]. Go on from Python, with the same added_losses."
            )
        if (probe := record.get("optimizer")) and self.optimizer is None:
            raise UserError(
                f"{run} was trained with an optimizer from Python. Go on from Python, with the "
                f"same optimizer, or start from its weights with model.pretrained={run}."
            )
        if self.optimizer is not None:
            updates = self._probe(shapes, probe["steps"]) if probe else []
            if not probe or not _are_close(updates, probe["updates"]):
                raise UserError(
                    f"{run} was trained with another optimizer, or with other settings of it. Give "
                    f"the same, or start from its weights with model.pretrained={run}."
                )

    def _probe(self, shapes: Mapping[str, Any], steps: int) -> list[float]:
        """The norms of the optimizer's first updates to tiny weights, which tell it from others."""
        optimizer: Any = self.make_optimizer(optax.constant_schedule(0.01), steps)
        tiny = {name: tuple(min(n, 3) for n in x.shape) for name, x in shapes.items()}

        def arrays(phase: float) -> dict[str, Array]:
            values = {n: 1 + np.sin(phase + np.arange(math.prod(s))) for n, s in tiny.items()}
            return {n: jnp.asarray(x.reshape(tiny[n]), jnp.float32) for n, x in values.items()}

        weights, norms = arrays(0), []
        with jax.default_matmul_precision("highest"):
            try:
                state = optimizer.init(weights)
                for step in range(PROBE_STEPS):
                    updates, state = optimizer.update(arrays(step + 1), state, weights, value=1.0)
                    norms.append(
                        math.sqrt(
                            sum(np.square(np.float64(x)).sum() for x in jax.tree.leaves(updates))
                        )
                    )
            except (TypeError, ValueError, IndexError):  # It may work only on the real shapes.
                return []
        return norms


def _are_close(a: list[float], b: list[float]) -> bool:
    return len(a) == len(b) and np.allclose(a, b, rtol=1e-3, atol=0, equal_nan=True)


def _storable(optimizer: optax.GradientTransformationExtraArgs) -> optax.GradientTransformation:
    """The optimizer with a state that a checkpoint can hold: no typed keys and no empty arrays."""

    def is_key(x: Any) -> bool:
        return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)

    def stored(first: Any, x: Any) -> Any:
        if is_key(first):
            return jax.random.key_data(x)
        return jnp.asarray(x, first.dtype) if first.size else None

    def restored(first: Any, x: Any) -> Any:
        if is_key(first):
            return jax.random.wrap_key_data(x, impl=jax.random.key_impl(first))
        return x if first.size else first

    def first_state(weights: Any) -> Any:
        return jax.tree.map(jnp.asarray, optimizer.init(weights))

    def init(weights: Any) -> Any:
        return jax.tree.map(lambda x: stored(x, x), first_state(weights))

    def update(gradients: Any, state: Any, weights: Any = None, **extra: Any) -> Any:
        first = first_state(weights)  # Only its types are read, so the compiler drops it.
        state = jax.tree.map(restored, first, state)
        updates, state = optimizer.update(gradients, state, weights, **extra)
        return updates, jax.tree.map(stored, first, state)

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


NO_ADDITIONS = Additions()
