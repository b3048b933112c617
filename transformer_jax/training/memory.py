"""How much memory a run needs on each device, estimated before anything is allocated."""

import math
from typing import Any, NamedTuple

import jax

from transformer_jax import hardware, sharding
from transformer_jax.errors import UserError
from transformer_jax.hardware import Compute
from transformer_jax.tasks.base import Batch
from transformer_jax.tasks.loss import MOST_LOGITS
from transformer_jax.training.evaluation import whole_rows
from transformer_jax.training.step import Trainer

ADVICE = (
    "For activations, raise train.accumulate, set compute.remat=true, or lower the batch or "
    "model.context. For weights, lower model.width or model.layers, or spread them with mesh.fsdp."
)


class Memory(NamedTuple):
    """Bytes on one device."""

    weights: int
    optimizer: int
    """With the moving average, if there is one."""
    gradients: int
    activations: int


def bytes_on_a_device(shapes: Any) -> int:
    leaves = jax.tree.leaves(shapes)
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def rows_of(batch: Batch) -> int:
    return int(next(iter(batch.values())).shape[0])


def estimate(trainer: Trainer, compute: Compute, batch: Batch, rows: int) -> Memory:
    state, mesh, pieces = trainer.abstract_state, trainer.mesh, trainer.config.microbatches
    work, tensor = trainer.task.work(batch), mesh.shape["tensor"]
    rows = whole_rows(mesh, rows, pieces) // (sharding.shards(mesh, "batch") * pieces)
    logits = min(rows * work.tokens * work.outputs // tensor, MOST_LOGITS)
    weights = bytes_on_a_device(state.weights)
    gradients = bytes_on_a_device([state.weights[name] for name in trainer.trained])
    return Memory(
        weights,
        bytes_on_a_device((state.optimizer, state.average)),
        gradients * (1 + (pieces > 1))
        + weights * compute.scan,  # a running sum; the stacked layers
        rows * work.activation_bytes(compute, tensor) + 3 * 4 * logits,
    )


def check_fits(needed: Memory) -> None:
    """Activations count by half, since their estimate must never refuse a run that would fit."""
    capacity = hardware.device_memory()
    if needed.weights + needed.optimizer + needed.activations // 2 > capacity:
        parts = ", ".join(f"{name} {size / 1e9:,.1f}" for name, size in needed._asdict().items())
        raise UserError(
            f"This run needs about {sum(needed) / 1e9:,.1f} GB on each device ({parts}), and one "
            f"has {capacity / 1e9:,.1f} GB. {ADVICE}"
        )


def check_weights_fit(shapes: Any, int8: bool) -> None:
    """For a model that is only run."""
    leaves = [x.update(dtype="int8") if int8 else x for x in jax.tree.leaves(shapes)]
    if (needed := bytes_on_a_device(leaves)) > (capacity := hardware.device_memory()):
        raise UserError(
            f"This model's weights take {needed / 1e9:,.1f} GB on each device, and one has "
            f"{capacity / 1e9:,.1f} GB. Set precision=bfloat16 or precision=int8, spread them over "
            "several devices with mesh.tensor or mesh.fsdp, or choose a smaller model."
        )
