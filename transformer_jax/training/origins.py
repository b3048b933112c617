"""Where a trained model comes from: one of our runs, or a published checkpoint."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import jax

from transformer_jax import sharding
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.layers.linear import lora_names, merge_lora
from transformer_jax.layers.parameters import HEAD_PREFIX, Role, Roles
from transformer_jax.pretrained.checkpoint import Checkpoint
from transformer_jax.tasks.base import FACTS, find_task
from transformer_jax.training import checkpoints
from transformer_jax.training.run_folder import RunFolder

Shapes = Mapping[str, jax.ShapeDtypeStruct]
THIS_MACHINE: dict[str, Any] = {"mesh": {}, "compute": {}}
"""Resets the sections that suited the machine that trained, and need not suit this one."""


class Origin(Protocol):
    """A trained model in storage."""

    path: str
    task: str

    @property
    def tokenizer(self) -> Tokenizer | None: ...

    @property
    def facts(self) -> dict[str, Any]: ...

    def settings(self, task: str) -> dict[str, Any]:
        """The sections of a config for running the model on a task."""

    def weights(
        self, shapes: Shapes, roles: Roles, new_head: bool
    ) -> Iterator[tuple[str, jax.Array]]:
        """Yields each weight with the type and sharding of its shape.

        With `new_head`, the weights of a head that the model lacks are left out.
        """


def open_origin(model: str | os.PathLike[str], task: str | None = None) -> Origin:
    """Opens a run folder or a published checkpoint, and refuses one that cannot do `task`."""
    path = os.fspath(model)
    origin: Origin = SavedRun(RunFolder(path)) if RunFolder(path).settings() else Checkpoint(path)
    if task and (requested := find_task(task)).body != (saved := find_task(origin.task)).body:
        raise UserError(
            f"{path} is a model for {saved.name} ({saved.body}), and {requested.name} needs "
            f"another kind ({requested.body}). Choose another model or task."
        )
    return origin


class SavedRun:
    """A run's best weights, with any LoRA merged in."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.path = folder, folder.path
        self._settings = folder.settings() or {}
        self.task: str = self._settings["task"]
        self.loaded_step: int | None = None
        """The step that `weights` last read: the best, unless that checkpoint is damaged."""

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

    def weights(
        self, shapes: Shapes, roles: Roles, new_head: bool
    ) -> Iterator[tuple[str, jax.Array]]:
        found = checkpoints.read_best(
            self.folder, lambda checkpoint: self._restore(checkpoint, shapes, roles, new_head)
        )
        for name in [name for name in shapes if name in found]:
            x, shape, factors = found.pop(name), shapes[name], lora_names(name)
            if Role.BLOCK_MATRIX in roles[name] and factors[0] in found:
                x = merge_lora(x, *map(found.pop, factors))
            if x.shape != shape.shape:  # A shorter model.context keeps the first positions.
                x = x[: shape.shape[0]].astype(shape.dtype)
            yield name, jax.device_put(x, shape.sharding)

    def _restore(
        self, checkpoint: checkpoints.Checkpoint, shapes: Shapes, roles: Roles, new_head: bool
    ) -> dict[str, jax.Array]:
        prefix = "average." if self._settings["train"]["average"] > 0 else "weights."
        stored = checkpoint.shapes(prefix)
        replicated = sharding.sharding(next(iter(shapes.values())).sharding.mesh)
        targets, as_stored = {}, []
        for name, shape in shapes.items():
            role = roles[name]
            if name in stored or not (new_head and Role.HEAD in role):
                targets[name] = shape
            if Role.BLOCK_MATRIX in role:
                as_stored += [factor for factor in lora_names(name) if factor in stored]
            if Role.POSITION_TABLE in role and stored.get(name, (0,))[0] > shape.shape[0]:
                as_stored.append(name)
        for name in as_stored:
            targets[name] = jax.ShapeDtypeStruct(stored[name], "float32", sharding=replicated)
        heads = [name for name in stored if name.startswith(HEAD_PREFIX)]
        self.loaded_step = checkpoint.step
        return checkpoint.restore(targets, prefix, heads)
