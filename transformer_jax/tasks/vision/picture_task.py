"""What the tasks on pictures share."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.data.formats import media, pictures
from transformer_jax.data.pipeline.examples import Arrays
from transformer_jax.inference.batching import in_rows
from transformer_jax.tasks.base import Batch
from transformer_jax.tasks.file_task import FileTask


class PictureTask(FileTask):
    reads_text = False
    suffixes = pictures.SUFFIXES

    def normalised(self, batch: Batch) -> dict[str, Any]:
        """The model's arguments. Pixels travel to the device as bytes."""
        mean, deviation = (np.float32(self.facts["pixels"][key]) for key in ("mean", "deviation"))
        sizes = {"sizes": batch["sizes"]} if "sizes" in batch else {}
        return {"pixels": (batch["pixels"] / np.float32(255) - mean) / deviation, **sizes}

    def outputs(
        self, model: Any, mesh: Mesh, inputs: Iterable[Any], prepare: Callable[[Any], Arrays]
    ) -> Iterator[tuple[Arrays, Any]]:
        """Each input as it was prepared, with the model's output. Few are in memory at one time."""
        rows = max((4096 if jax.default_backend() == "cpu" else 32_768) // self.row_tokens, 1)
        waiting = iter(inputs)
        while chunk := list(itertools.islice(waiting, max(rows * mesh.size, 16))):
            prepared = media.in_parallel(prepare, chunk)
            found = in_rows(
                lambda batch: _call(model, self.normalised(batch)), mesh, prepared, rows
            )
            yield from zip(prepared, found, strict=True)


@jax.jit
def _call(model: Any, arguments: dict[str, Any]) -> Any:
    return jax.tree.map(lambda x: sharding.constrain(x.astype("float32")), model(**arguments))
