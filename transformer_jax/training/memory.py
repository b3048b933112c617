"""How much memory a run needs on each device, by formula, before anything is allocated."""

import math
from typing import Any, NamedTuple

import jax

from transformer_jax import sharding
from transformer_jax.errors import UserError
from transformer_jax.hardware import devices
from transformer_jax.hardware.compute import Compute
from transformer_jax.models.cost import Work
from transformer_jax.tasks.base import Batch
from transformer_jax.training.step import Trainer

ADVICE = (
    "For activations, raise train.accumulate or mesh.context, set compute.remat=true, or lower the "
    "batch or model.context. For weights, lower model.width or model.layers, or spread them with "
    "mesh.fsdp."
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


def of_state(trainer: Trainer) -> Memory:
    """The memory that does not depend on the batch."""
    state = trainer.abstract_state
    return Memory(
        bytes_on_a_device(state.weights),
        bytes_on_a_device((state.optimizer, state.average)),
        bytes_on_a_device([state.weights[name] for name in trainer.trained]),
        0,
    )


def of_activations(work: Work, rows: int, compute: Compute, mesh: sharding.AnyMesh) -> int:
    """The bytes of activations and logits, for a microbatch of `rows` rows on each device."""
    tensor, context = (sharding.shards(mesh, axis) for axis in ("hidden", "length"))
    size = jax.numpy.dtype(compute.activation_dtype).itemsize
    logits = rows * work.tokens * work.outputs // (tensor * context)
    logits = min(logits, compute.platform.max_logits)
    table = work.outputs * work.config.width // tensor  # The loss has a copy and a gradient of it.
    kept = rows * work.activation_bytes(compute, tensor) // context
    return kept + 3 * size * logits + (4 + size) * table


def check_weights_fit(shapes: Any, int8: bool) -> None:
    """Refuses to load a model for inference if its weights do not fit the devices."""
    leaves = [x.update(dtype="int8") if int8 else x for x in jax.tree.leaves(shapes)]
    if (needed := bytes_on_a_device(leaves)) > (capacity := devices.running_memory()):
        raise UserError(
            f"This model's weights take {needed / 1e9:,.1f} GB on each device, and one has "
            f"{capacity / 1e9:,.1f} GB. Set precision=bfloat16 or precision=int8, spread them over "
            "several devices with mesh.tensor or mesh.fsdp, or choose a smaller model."
        )
