"""Runs a model on pictures."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.data.formats import media
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference.batching import in_rows
from transformer_jax.tasks.base import Batch
from transformer_jax.tasks.file_task import FileTask
from transformer_jax.utils.flax import nnx


def model_inputs(task: FileTask, batch: Batch) -> dict[str, Any]:
    """The model's arguments. Pixels go to the device as bytes, and are normalised there."""
    mean, deviation = (np.float32(task.facts["pixels"][key]) for key in ("mean", "deviation"))
    sizes = {"sizes": batch["sizes"]} if "sizes" in batch else {}
    return {"pixels": (batch["pixels"] / np.float32(255) - mean) / deviation, **sizes}


def run_on_pictures(
    task: FileTask,
    model: nnx.Module,
    mesh: Mesh,
    pictures: Iterable[Any],
    prepare: Callable[[Any], Arrays],
) -> Iterator[tuple[Arrays, Any]]:
    """Each prepared picture with the model's output for it. Few are in memory at one time."""
    rows = max(2 * DEFAULT.platform.inference_tokens // task.row_tokens, 1)
    remaining = iter(pictures)
    while chunk := list(itertools.islice(remaining, max(rows * mesh.size, 16))):
        prepared = media.in_parallel(prepare, chunk)
        outputs = in_rows(lambda x: _forward(model, model_inputs(task, x)), mesh, prepared, rows)
        yield from zip(prepared, outputs, strict=True)


@jax.jit
def _forward(model: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    return jax.tree.map(lambda x: sharding.constrain(x.astype("float32")), model(**arguments))
