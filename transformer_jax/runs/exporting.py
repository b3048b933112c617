"""Writes a model, or a run's LoRA adapter, as a folder for transformers or peft."""

import functools
import os
from pathlib import Path

import jax.numpy as jnp
from jax.sharding import Mesh

from transformer_jax.config.schema import Config
from transformer_jax.data.io import hub
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.layers.parameters import Role, Roles
from transformer_jax.models.blueprint import Blueprint
from transformer_jax.models.catalog import model_class
from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import export, peft
from transformer_jax.pretrained.checkpoint import Checkpoint
from transformer_jax.runs.opening import Opened
from transformer_jax.training.origins import Origin, SavedRun
from transformer_jax.utils.storage import absolute


def export_model(opened: Opened, mesh: Mesh, out: str | os.PathLike[str], adapter: bool) -> None:
    """The weights are read again, since those in memory may be rounded to the compute type."""
    (config, task, origin), folder = opened, Path(absolute(out))
    if "://" in os.fspath(out) or folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
        raise UserError(f"{os.fspath(out)} is in use or not local. Export to a new local folder.")
    if config.precision == "int8":
        raise UserError("An export holds the weights as they are. Leave precision=int8 out.")
    name, tokenizer, decode = task.for_export()
    model = config.model.replace(vocabulary=tokenizer and task.vocabulary)
    family = export.find_family(model, name, model_class(task.body, model))
    blueprint = Blueprint(functools.partial(task.build, compute=DEFAULT))
    roles, dtype = blueprint.roles, jnp.dtype(origin.precision)
    shapes = {
        key: x.update(dtype=dtype) if roles[key].is_matrix else x
        for key, x in blueprint.sharded_shapes(mesh).items()
    }
    lora = None
    if adapter:
        run = _with_only_lora(origin, roles)
        lora = _adapter(run, config, mesh)
        weights = dict(run.starting_weights(shapes, roles))
    else:
        weights = dict(origin.weights(shapes, roles, new_head=False))
    labels, facts, prefix = task.labels, task.facts, config.data.prefix.strip()
    export.export(
        folder, family, name, model, decode, weights, tokenizer, labels, facts, prefix, lora
    )


def _with_only_lora(origin: Origin, roles: Roles) -> SavedRun:
    if not (isinstance(origin, SavedRun) and origin.has_lora):
        raise UserError(
            f"{origin.path} is no run with model.lora_rank. Export it without --adapter."
        )
    if any(Role.HEAD in role for role in roles.values()):
        raise UserError(f"{origin.path} has trained a head as well. Export it without --adapter.")
    return origin


def _adapter(run: SavedRun, config: Config, mesh: Mesh) -> peft.Adapter:
    """A base on the hub is only named, if it has the run's settings. Any other is written too."""
    factors, start = run.lora_factors(mesh), config.model.pretrained or ""
    if run.base is None:
        name, revision = start if hub.is_name(start) else None, None
    else:
        name, revision = run.base.revision and run.base.model, run.base.revision
    if name and _reads_alike(Checkpoint(name, revision), config):
        return peft.Adapter(factors, name, revision)
    return peft.Adapter(factors, None)


def _reads_alike(base: Checkpoint, config: Config) -> bool:
    """The prefix and the stretching of positions are in `config.json`, which an adapter lacks."""
    published = base.settings(base.task)
    own, theirs = (
        (model.rotary_factor, model.yarn_context)
        for model in (config.model, ModelConfig(**published["model"]))
    )
    return own == theirs and config.data.prefix.strip() == published["data"].get("prefix", "")
