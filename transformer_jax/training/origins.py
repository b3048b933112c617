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
from transformer_jax.layers.linear import lora_names, merge_lora
from transformer_jax.layers.parameters import HEAD_PREFIX, Role, Roles
from transformer_jax.pretrained.checkpoint import Checkpoint
from transformer_jax.tasks.base import FACTS, find_task
from transformer_jax.training import checkpoints
from transformer_jax.training.run_folder import CHECKPOINTS, RunFolder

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
    """Opens a run or a published model, and refuses one that cannot do `task`."""
    path = os.fspath(model)
    origin: Origin = open_run(path) or Checkpoint(path)
    if not task:
        return origin
    requested, saved = find_task(task), find_task(origin.task)
    if saved.body not in (requested.body, *requested.other_bodies):
        raise UserError(
            f"{path} is a model for {saved.name} ({saved.body}), and {requested.name} needs "
            f"another kind ({requested.body}). Choose another model or task."
        )
    return origin


def open_run(path: str | os.PathLike[str]) -> "SavedRun | None":
    """The run at `RUN` or at `RUN/checkpoints/STEP`, or None if the path is neither."""
    if (folder := RunFolder(path)).settings():
        return SavedRun(folder)
    match = re.fullmatch(rf"(.*)/{CHECKPOINTS}/([0-9]+)", folder.path, re.DOTALL)
    if match and (folder := RunFolder(match[1])).settings():
        return SavedRun(folder, int(match[2]))
    return None


class SavedRun:
    """A run's best weights, or those of a given step, with any LoRA merged in."""

    def __init__(self, folder: RunFolder, step: int | None = None) -> None:
        self.folder, self.step = folder, step
        self.path = folder.path if step is None else folder / f"{CHECKPOINTS}/{step}"
        self._settings = folder.settings() or {}
        self.task: str = self._settings["task"]
        self.loaded_step: int | None = None
        """The step that `weights` last read: the best, unless that checkpoint is damaged."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer.load(self.folder.path) if find_task(self.task).reads_text else None

    @property
    def facts(self) -> dict[str, Any]:
        if not self.folder.has(FACTS):
            raise UserError(f"{self.folder / FACTS} is missing. Copy the whole run folder again.")
        return dict(self.folder.read_json(FACTS))

    def checkpoint(self) -> checkpoints.Checkpoint:
        """That of the given step, or else the latest."""
        if not (steps := checkpoints.saved_steps(self.folder)):
            raise checkpoints.none_yet(self.folder)
        if self.step not in (None, *steps):
            kept = ", ".join(map(str, sorted(steps)))
            raise UserError(
                f"{self.folder} has no checkpoint of step {self.step}, only of {kept}. "
                "train.keep_every and train.keep_best keep more."
            )
        return checkpoints.Checkpoint(self.folder, self.step or steps[0])

    def settings(self, task: str) -> dict[str, Any]:
        model = self._settings["model"] | {"lora_rank": 0}
        if (body := find_task(self.task).body) in find_task(task).other_bodies:
            model["backbone"] = body
        return self._settings | THIS_MACHINE | {"model": model}

    def weights(
        self, shapes: Shapes, roles: Roles, new_head: bool
    ) -> Iterator[tuple[str, jax.Array]]:
        read = functools.partial(self._restore, shapes=shapes, roles=roles, new_head=new_head)
        is_best = self.step is None
        found = checkpoints.read_best(self.folder, read) if is_best else read(self.checkpoint())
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
        heads = [name for name in stored if name.startswith((HEAD_PREFIX, "output"))]
        self.loaded_step = checkpoint.step
        return checkpoint.restore(targets, prefix, heads)
