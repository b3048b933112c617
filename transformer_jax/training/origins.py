"""Where a trained model comes from: one of our runs, or a published checkpoint."""

import functools
import itertools
import os
import re
from collections.abc import Callable, Collection
from typing import Any, Protocol

import jax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.layers.linear import lora_names, merge_lora
from transformer_jax.layers.parameters import HEAD_PREFIX, Role, Roles
from transformer_jax.models.blueprint import Weights
from transformer_jax.pretrained.checkpoint import Checkpoint
from transformer_jax.tasks.base import FACTS, find_task
from transformer_jax.training import checkpoints
from transformer_jax.training.frozen import BASE, FrozenModel, NamedArrays, Shapes
from transformer_jax.training.run_folder import CHECKPOINTS, RunFolder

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

    @property
    def precision(self) -> str:
        """The type that holds its matrices exactly."""

    @property
    def revision(self) -> str | None:
        """The commit that has all of it, if it is a model on the hub."""

    def settings(self, task: str) -> dict[str, Any]:
        """The sections of a config for running the model on a task."""

    def weights(self, shapes: Shapes, roles: Roles, new_head: bool) -> NamedArrays:
        """Yields each weight with the type and sharding of its shape.

        With `new_head`, the weights of a head that the model lacks are left out.
        """


def open_origin(model: str | os.PathLike[str], task: str | None = None) -> Origin:
    """Opens a run or a published model, and refuses one that cannot do `task`."""
    path = os.fspath(model)
    origin = open_revision(path, None)
    if not task:
        return origin
    requested, saved = find_task(task), find_task(origin.task)
    if saved.body not in (requested.body, *requested.other_bodies):
        raise UserError(
            f"{path} is a model for {saved.name} ({saved.body}), and {requested.name} needs "
            f"another kind ({requested.body}). Choose another model or task."
        )
    return origin


def open_revision(path: str, revision: str | None) -> Origin:
    return open_run(path) or Checkpoint(path, revision)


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

    precision, revision = "float32", None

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

    def weights(self, shapes: Shapes, roles: Roles, new_head: bool) -> NamedArrays:
        return self._weights(shapes, roles, new_head, merge=True)

    @property
    def has_lora(self) -> bool:
        return bool(self._settings["model"].get("lora_rank"))

    @property
    def has_start(self) -> bool:
        """Whether it can give the weights that it started from."""
        return self.has_lora or self.base is not None

    def starting_weights(self, shapes: Shapes, roles: Roles) -> NamedArrays:
        """The base without its LoRA, or the reference of a run on preferences."""
        if self.has_lora or self.base is None:
            return self._weights(shapes, roles, new_head=False, merge=False)
        return ((name, _fitted(x, shapes[name])) for name, x in self.base.read(shapes, roles))

    def lora_factors(self, mesh: Mesh) -> Weights:
        def read(checkpoint: checkpoints.Checkpoint) -> Weights:
            stored = checkpoint.shapes(self._prefix)
            factors = {n: _as_stored(shape, mesh) for n, shape in stored.items() if ".lora_" in n}
            return checkpoint.restore(factors, self._prefix, list(stored))

        return self._read(read)

    @functools.cached_property
    def base(self) -> FrozenModel | None:
        """The model that it started from, if it keeps that apart from its checkpoints."""
        is_apart = self._settings.get("tuning", {}).get("frozen_precision")
        if not self.has_lora:
            has_record = self.folder.has(f"{CHECKPOINTS}/{BASE}.json")
            is_apart = find_task(self.task).has_reference and (is_apart or has_record)
        if not (is_apart and (start := self._settings["model"].get("pretrained"))):
            return None
        return FrozenModel.of_run(self.folder, BASE, start, open_revision)

    @property
    def _prefix(self) -> str:
        return "average." if self._settings["train"]["average"] > 0 else "weights."

    def _read(self, read: Callable[[checkpoints.Checkpoint], Weights]) -> Weights:
        is_best = self.step is None
        return checkpoints.read_best(self.folder, read) if is_best else read(self.checkpoint())

    def _weights(self, shapes: Shapes, roles: Roles, new_head: bool, merge: bool) -> NamedArrays:
        base = self.base if self.has_lora else None
        frozen = {name: x for name, x in shapes.items() if base and name in base.arrays}
        found = self._read(lambda x: self._restore(x, shapes, roles, new_head, frozen.keys()))
        own = ((name, found.pop(name)) for name in shapes if name in found)
        for name, x in itertools.chain(own, base.read(frozen, roles) if base else ()):
            if merge and Role.BLOCK_MATRIX in roles[name] and lora_names(name)[0] in found:
                x = merge_lora(x.astype("float32"), *map(found.pop, lora_names(name)))
            yield name, _fitted(x, shapes[name])

    def _restore(
        self,
        checkpoint: checkpoints.Checkpoint,
        shapes: Shapes,
        roles: Roles,
        new_head: bool,
        frozen: Collection[str],
    ) -> Weights:
        stored, mesh = checkpoint.shapes(self._prefix), next(iter(shapes.values())).sharding.mesh
        targets, as_stored = {}, []
        for name, shape in shapes.items():
            role = roles[name]
            if name in stored or not (name in frozen or (new_head and Role.HEAD in role)):
                targets[name] = shape
            if Role.BLOCK_MATRIX in role:
                as_stored += [factor for factor in lora_names(name) if factor in stored]
            if Role.POSITION_TABLE in role and stored.get(name, (0,))[0] > shape.shape[0]:
                as_stored.append(name)
        targets |= {name: _as_stored(stored[name], mesh) for name in as_stored}
        heads = [name for name in stored if name.startswith((HEAD_PREFIX, "output"))]
        self.loaded_step = checkpoint.step
        return checkpoint.restore(targets, self._prefix, heads)


def _as_stored(shape: tuple[int, ...], mesh: Mesh) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "float32", sharding=sharding.sharding(mesh))


def _fitted(x: jax.Array, shape: jax.ShapeDtypeStruct) -> jax.Array:
    if x.shape != shape.shape:  # A shorter model.context keeps the first positions.
        x = x[: shape.shape[0]]
    return jax.device_put(x.astype(shape.dtype), shape.sharding)
