"""AdamW and Muon, with schedules and clipping, from Optax's parts."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec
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
    axes: Mapping[str, sharding.Axes] | None = None,
) -> optax.GradientTransformation:
    """An optimizer for a model, or for its weights by dotted name.

    `roles` decides which weights decay and which Muon takes, and `axes` says how a mesh splits
    them. A weight that they lack is treated as one of a plain Flax module.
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
            optax.stateless(lambda updates, _: _orthogonalise(updates, axes or {}, compute)),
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
    return _map_named(lambda name, x: function(roles.get(name) or role_of(name, x.ndim)), weights)


def _map_named(function: Callable[[str, Array], Any], weights: Any) -> Any:
    def visit(path: Any, leaf: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return jax.tree.map(functools.partial(function, name), leaf)

    return jax.tree.map_with_path(visit, weights, is_leaf=lambda x: isinstance(x, nnx.Variable))


def _orthogonalise(updates: Any, axes: Mapping[str, sharding.Axes], compute: Compute) -> Any:
    """Muon's update, of each expert by itself. Matrices that are shaped alike are stacked."""
    (matrices, structure), mesh = jax.tree.flatten(updates), sharding.active_mesh()
    alike = defaultdict(list)
    for index, name in enumerate(jax.tree.leaves(_map_named(lambda name, _: name, updates))):
        shape = matrices[index].shape
        own = axes.get(name, ("embed", *[None] * (len(shape) - 1)))
        alike[shape, () if mesh is None else sharding.partition(mesh, shape, own)].append(index)
    for ((*_, outputs, inputs), spec), indices in alike.items():
        stack = jnp.stack([matrices[index] for index in indices])
        stack /= jnp.linalg.norm(stack, axis=(-2, -1), keepdims=True) + 1e-8
        splits = [sharding.mesh_axes(entry) for entry in tuple(spec)[-2:]]
        run = functools.partial(_on_whole_matrices, splits=splits, compute=compute)
        if mesh is not None:
            specs = PartitionSpec(None, *spec)
            run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
        stack = run(stack.astype(compute.activation_dtype))
        for row, index in enumerate(indices):
            matrices[index] = stack[row].astype(jnp.float32) * max(1, outputs / inputs) ** 0.5
    return jax.tree.unflatten(structure, matrices)


def _on_whole_matrices(stack: Array, splits: list[tuple[str, ...]], compute: Compute) -> Array:
    """Devices trade their parts of all matrices for a few whole ones, and back after the iteration.

    `splits` has the mesh axes that split the outputs and the inputs. Left to find this exchange
    itself, XLA copies the whole stack to every device.
    """
    x = stack.reshape(count := math.prod(stack.shape[:-2]), *stack.shape[-2:])
    exchanges = [(names, axis) for axis, names in enumerate(splits, start=1) if names]
    devices = math.prod(jax.lax.axis_size(names) for names, _ in exchanges)
    x = jnp.pad(x, ((0, -count % devices), (0, 0), (0, 0)))
    for names, axis in exchanges:
        x = jax.lax.all_to_all(x, names, 0, axis, tiled=True)
    x = _newton_schulz(x, compute)
    for names, axis in reversed(exchanges):
        x = jax.lax.all_to_all(x, names, axis, 0, tiled=True)
    return x[:count].reshape(stack.shape)


def _newton_schulz(x: Float[Array, "matrices outputs inputs"], compute: Compute) -> Array:
    """X <- a X + (b A + c A²) X with A = X Xᵀ, which takes each singular value of X towards 1."""
    a, b, c = NEWTON_SCHULZ
    times = functools.partial(product, compute=compute, dtype=compute.activation_dtype)

    def iterate(_: int, x: Array) -> Array:
        gram = times("mik,mjk->mij", x, x)
        return a * x + times("mij,mjk->mik", b * gram + c * times("mij,mjk->mik", gram, gram), x)

    tall = x.shape[1] > x.shape[2]  # A is smaller for the transpose.
    x = jax.lax.fori_loop(0, 5, iterate, x.mT if tall else x)
    return x.mT if tall else x
