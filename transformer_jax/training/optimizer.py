"""AdamW and Muon, with schedules and clipping, from Optax's parts."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from transformer_jax import sharding
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.linear import product
from transformer_jax.layers.parameters import Role, Roles, role_of
from transformer_jax.utils.flax import nnx
from transformer_jax.utils.settings import NonNegative, Positive, Rate, Settings, Share, Whole

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
"""The coefficients of Muon's iteration (Jordan et al., 2024), which is run five times."""


class OptimizerConfig(Settings):
    name: Literal["adamw", "muon"] = "adamw"
    """Muon takes the blocks' matrices, and leaves the other weights to AdamW."""
    learning_rate: Positive = 1e-3
    """AdamW's peak learning rate."""
    muon_ratio: Positive = 2.5
    """Muon's rate as a multiple of AdamW's."""
    momentum: Rate = 0.9
    """Muon's momentum, and AdamW's first beta."""
    beta2: Rate = 0.98
    """AdamW's second beta."""
    epsilon: Positive = 1e-8
    """Added to AdamW's root of the second moment."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, multiplied by the learning rate. Biases and norms have none."""
    clip: NonNegative = 1.0
    """The largest norm of the whole gradient. 0 does not clip."""
    schedule: Literal["trapezoid", "cosine", "inverse_sqrt", "constant"] = "trapezoid"
    """`trapezoid` is flat, and then falls linearly."""
    warmup: Whole = 100
    """Steps of linear rise. In a schedule that ends with the run, at most a tenth of the run."""
    cooldown: Share = 0.6
    """The last share of a trapezoid, in which the rate falls linearly."""
    cooldown_start: Whole | None = None
    """Or the step from which it falls. `branch` sets this."""
    floor: Share = 0.0
    """The share of the rate that a trapezoid or cosine ends on."""


class Phases(NamedTuple):
    """A schedule's lengths in steps. They are traced where a run's length is not yet known."""

    steps: Any
    warmup: Any
    cooldown: Any

    @classmethod
    def of(cls, config: OptimizerConfig, steps: int) -> "Phases":
        endless = config.schedule in ("inverse_sqrt", "constant")
        warmup = config.warmup if endless else min(config.warmup, steps // 10)
        start = config.cooldown_start
        cooldown = round(config.cooldown * steps) if start is None else steps - start
        return cls(steps, max(warmup, 1), max(cooldown, 1))


def make_schedule(config: OptimizerConfig, length: int | Phases) -> optax.Schedule:
    """AdamW's learning rate, as a function of the number of steps already taken."""
    steps, warmup, cooldown = length if isinstance(length, Phases) else Phases.of(config, length)

    # Optax has these two shapes, but not for traced lengths.
    def trapezoid(step: Any) -> Array:
        left = 1 - jnp.clip(step - (steps - cooldown), 0, cooldown) / cooldown
        return (1 - config.floor) * left + config.floor

    def cosine(step: Any) -> Array:
        left = 0.5 * (1 + jnp.cos(jnp.pi * jnp.minimum(step, 1.0 * steps) / (1.0 * steps)))
        return (1 - config.floor) * left + config.floor

    shapes: dict[str, optax.Schedule] = {
        "trapezoid": trapezoid,
        "cosine": cosine,
        "inverse_sqrt": lambda step: jnp.minimum(1, jnp.sqrt(warmup / (step + 1))),
        "constant": optax.constant_schedule(1),
    }
    shape = shapes[config.schedule]
    return lambda step: config.learning_rate * jnp.minimum(1, (step + 1) / warmup) * shape(step)


def make_optimizer(
    config: OptimizerConfig,
    length: int | Phases,
    compute: Compute = DEFAULT,
    roles: Roles | None = None,
) -> optax.GradientTransformation:
    """An optimizer for a model, or for its weights by dotted name.

    `roles` decides which weights decay and which Muon takes. A weight that it lacks is treated as
    one of a plain Flax module.
    """
    by_role = functools.partial(_map_roles, roles or {})
    decay = optax.add_decayed_weights(
        config.weight_decay, mask=functools.partial(by_role, lambda role: role.is_matrix)
    )
    direction = optax.chain(
        optax.scale_by_adam(config.momentum, config.beta2, config.epsilon), decay
    )
    if config.name == "muon":
        muon = optax.chain(
            optax.trace(config.momentum, nesterov=True),
            optax.stateless(lambda updates, _: _orthogonalise(updates, compute)),
            decay,
            optax.scale(config.muon_ratio),
        )
        labels = functools.partial(by_role, lambda role: "muon" if role.uses_muon else "adamw")
        direction = optax.partition({"adamw": direction, "muon": muon}, labels)
    return optax.chain(
        optax.clip_by_global_norm(config.clip) if config.clip else optax.identity(),
        direction,
        optax.scale_by_learning_rate(make_schedule(config, length)),
    )


def _map_roles(roles: Roles, function: Callable[[Role], Any], weights: Any) -> Any:
    """A tree like `weights`, with a function of each weight's role in place of its array."""

    def visit(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return jax.tree.map(lambda x: function(roles.get(name) or role_of(name, x.ndim)), leaf)

    return jax.tree.map_with_path(visit, weights, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _orthogonalise(updates: Any, compute: Compute) -> Any:
    """Muon's update. Matrices of one shape are stacked, and each device takes whole matrices."""
    matrices, structure = jax.tree.flatten(updates)
    by_shape = defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_shape[matrix.shape].append(index)
    for (outputs, inputs), indices in by_shape.items():
        stack = _newton_schulz(jnp.stack([matrices[index] for index in indices]), compute)
        for row, index in enumerate(indices):
            matrices[index] = stack[row].astype(jnp.float32) * max(1, outputs / inputs) ** 0.5
    return jax.tree.unflatten(structure, matrices)


def _newton_schulz(stack: Float[Array, "matrices outputs inputs"], compute: Compute) -> Array:
    """X <- a X + (b A + c A²) X with A = X Xᵀ, which takes each singular value of X towards 1."""
    (a, b, c), dtype = NEWTON_SCHULZ, compute.activation_dtype
    times = functools.partial(product, compute=compute, dtype=dtype)
    x = (stack / (jnp.linalg.norm(stack, axis=(1, 2), keepdims=True) + 1e-8)).astype(dtype)
    if (mesh := sharding.active_mesh()) is not None:
        padding = -len(x) % sharding.shards(mesh, "matrices")
        x = sharding.constrain(jnp.pad(x, ((0, padding), (0, 0), (0, 0))), "matrices")

    def iterate(_: int, x: Array) -> Array:
        gram = times("mik,mjk->mij", x, x)
        return a * x + times("mij,mjk->mik", b * gram + c * times("mij,mjk->mik", gram, gram), x)

    tall = x.shape[1] > x.shape[2]  # A is smaller for the transpose.
    x = jax.lax.fori_loop(0, 5, iterate, x.mT if tall else x)
    return sharding.constrain(x.mT if tall else x, "matrices")
