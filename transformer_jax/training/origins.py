"""Where a trained model comes from: one of our runs, or a published checkpoint."""

import functools
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import jax

from transformer_jax import sharding
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.layers.linear import LORA_SCALE, product
from transformer_jax.pretrained.checkpoint import Checkpoint
from transformer_jax.tasks.base import FACTS, find_task
from transformer_jax.training import checkpoints
from transformer_jax.training.run_folder import RunFolder

Shapes = Mapping[str, jax.ShapeDtypeStruct]
THIS_MACHINE: dict[str, Any] = {"mesh": {}, "compute": {}}
"""Sections that suited the machine that trained, and need not suit this one."""


class Origin(Protocol):
    path: str
    task: str

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def facts(self) -> dict[str, Any]: ...

    def settings(self, task: str) -> dict[str, Any]:
        """The sections of a config for running the model on a task."""

    def weights(self, shapes: Shapes, new_head: bool) -> Iterator[tuple[str, jax.Array]]:
        """One by one, where the shapes say. With `new_head`, a head may be left out."""


def open_origin(model: str | os.PathLike[str], task: str | None = None) -> Origin:
    """Refuses a model whose body cannot do the task."""
    place = os.fspath(model)
    origin: Origin
    origin = SavedRun(RunFolder(place)) if RunFolder(place).settings() else Checkpoint(place)
    if task and (wanted := find_task(task)).body != (own := find_task(origin.task)).body:
        raise UserError(
            f"{place} is a model for {own.name} ({own.body}), and {wanted.name} needs another kind "
            f"({wanted.body}). Choose another model or task."
        )
    return origin


class SavedRun:
    """A run's best weights, with any LoRA merged in."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path
        self._settings = folder.settings() or {}
        self.task: str = self._settings["task"]
        self.loaded_step: int | None = None
        """Whose weights `weights` last gave: the best step's, unless that checkpoint is damaged."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.path) if find_task(self.task).reads_text else None

    @property
    def facts(self) -> dict[str, Any]:
        if not self.folder.has(FACTS):
            raise UserError(f"{self.folder / FACTS} is missing. Copy the whole run folder again.")
        return dict(self.folder.read_json(FACTS))

    def settings(self, task: str) -> dict[str, Any]:
        return self._settings | THIS_MACHINE | {"model": self._settings["model"] | {"lora_rank": 0}}

    def weights(self, shapes: Shapes, new_head: bool) -> Iterator[tuple[str, jax.Array]]:
        found = checkpoints.read_best(
            self.folder, lambda checkpoint: self._restore(checkpoint, shapes, new_head)
        )
        for name in [name for name in found if name.endswith(".lora_down")]:
            kernel, up = (re.sub("lora_down$", other, name) for other in ("kernel", "lora_up"))
            update = LORA_SCALE * product("or,ri->oi", found.pop(up), found.pop(name))
            found[kernel] = (found[kernel] + update).astype(found[kernel].dtype)
        while found:
            name, x = found.popitem()
            rows, place = shapes[name].shape[0], shapes[name].sharding
            yield (
                name,
                jax.device_put(x[:rows].astype(shapes[name].dtype) if len(x) > rows else x, place),
            )

    def _restore(
        self, checkpoint: checkpoints.Checkpoint, shapes: Shapes, new_head: bool
    ) -> dict[str, jax.Array]:
        prefix = "average." if self._settings["train"]["average"] > 0 else "weights."
        stored = checkpoint.shapes(prefix)
        mesh = next(iter(shapes.values())).sharding.mesh
        wanted = {
            name: shape
            for name, shape in shapes.items()
            if name in stored or not (new_head and name.startswith("head."))
        }
        for name, size in stored.items():
            # A shorter model.context keeps the first of the learned positions.
            is_table = name.endswith("stem.positions.table") and name in wanted
            if ".lora_" in name or (is_table and size[0] > wanted[name].shape[0]):
                wanted[name] = jax.ShapeDtypeStruct(
                    size, "float32", sharding=sharding.sharding(mesh)
                )
        spare = [name for name in stored if name.startswith("head.")]
        self.loaded_step = checkpoint.step
        return checkpoint.restore(wanted, prefix, spare)
