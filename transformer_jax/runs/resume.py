"""Decides a resumed run's settings: the saved ones, plus those changes that are allowed."""

import contextlib
import dataclasses
import logging
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax

from transformer_jax.config import presets, sizing
from transformer_jax.config.schema import (
    ALTERNATIVES,
    PATH_SETTINGS,
    SPLITS,
    Config,
    Overrides,
    Source,
    load_config,
    user_settings,
)
from transformer_jax.data.config import general_key
from transformer_jax.errors import UserError, check_not_redacted, redact
from transformer_jax.training import checkpoints
from transformer_jax.training.run_folder import CHECKPOINTS, CONFIG, FACTS, RunFolder
from transformer_jax.utils.settings import flatten
from transformer_jax.utils.storage import absolute
from transformer_jax.utils.yaml_files import read_yaml

log = logging.getLogger(__name__)

MAY_CHANGE = (
    *sizing.LENGTH,
    *("train.patience", "mesh.", "compute.", "precision", "train.accumulate"),
    *("train.log_every", "train.eval_every", "train.checkpoint_", "train.keep_", "train.tracker"),
    *("train.profile_step", "train.peak_teraflops"),
    *("decode.", "data.max_skipped", "data.role_order"),
    *set(PATH_SETTINGS) - {"model.pretrained"},  # `check_data` compares what is trained on.
)
SCORING = ("train.scored_examples", "data.bleu_tokenizer", "decode.threshold")
"""These may change only while the loss ranks the steps, as they would rescale any other score."""
DEVICE_CHOICES = (
    *("mesh.data", "mesh.fsdp", "train.accumulate", "train.peak_teraflops"),
    *("compute.remat", "compute.attention"),
)
"""These suit one machine. On another they are chosen again, unless the user gives them."""
BEFORE_THEY_EXISTED = {"data.max_skipped": 1.0}
"""How a run behaved whose config lacks a setting, where that is not the setting's default."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What a `train` command asks for."""

    config: Config
    """The config of a new run."""
    user_keys: frozenset[str]
    """The settings that the user gave, as opposed to a preset or a default."""
    preset: str | None
    """The preset that the command names, or that its file extends."""

    @property
    def settings(self) -> dict[str, Any]:
        """The config's values, without the guesses that stand in for those of `model.size`."""
        guessed = {"provisional", *self.config.provisional.split(",")}
        return {key: value for key, value in self.config.flat().items() if key not in guessed}


def read_request(source: Source | Config, overrides: Overrides, folder: RunFolder) -> Request:
    config, keys = load_config(source, overrides), set(user_settings(source, overrides))
    if isinstance(source, Config):
        return Request(config, frozenset(keys), None)
    (preset, in_files), in_overrides = _follow_extends(os.fspath(source)), set(flatten(overrides))
    # In `user_settings`, one decoding setting brings the defaults of all the others along.
    keys -= {key for key in keys if key.startswith("decode.")} - in_files - in_overrides
    if absolute(source) == folder / CONFIG:  # It describes the machine that the run was on.
        keys -= set(filter(_describes_machine, keys)) - in_overrides
    return Request(config, frozenset(keys), preset)


def request_on(saved: Config, overrides: Overrides) -> Request:
    """The request for a run's own config, with some changes."""
    keys = set(flatten(overrides))
    keys |= {key for group in ALTERNATIVES if keys.intersection(group) for key in group}
    return Request(saved.overridden(overrides), frozenset(keys), None)


def _describes_machine(key: str) -> bool:
    return key.startswith("mesh.") or key in DEVICE_CHOICES


def _follow_extends(source: str) -> tuple[str | None, set[str]]:
    """The preset under the user's files, if there is one, and the keys that those files have."""
    if not os.path.isfile(source):
        return source, set()
    settings = flatten(read_yaml(Path(source).read_bytes(), source))
    if not (base := settings.get("extends")):
        return None, set(settings)
    beside = Path(source).parent / str(base)
    preset, keys = _follow_extends(str(beside if beside.is_file() else base))
    return preset, keys | set(settings)


def request_facts(request: Request, config: Config) -> dict[str, Any]:
    """For `run.json`: the preset, and the requested value of each setting that the data changed."""
    requested, chosen = request.settings, config.flat()
    fitted = {
        key: requested[key]
        for key in requested
        if requested[key] != chosen[key] and general_key(key) not in PATH_SETTINGS
    }
    return {"preset": request.preset, "fitted": fitted}


def machine_facts(choices: Overrides) -> dict[str, Any]:
    """For `run.json`: the devices, and the settings that were chosen for them."""
    return {"devices": _devices(), "choices": choices}


def _devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def saved_config(folder: RunFolder) -> Config:
    if (stored := folder.settings()) is None:
        raise UserError(
            f"{folder} has {CHECKPOINTS}, but not the {CONFIG} of a run. Put that back, or choose "
            "another --out."
        )
    return Config().overridden(BEFORE_THEY_EXISTED | flatten(stored))


def resumed_config(request: Request, saved: Config, folder: RunFolder) -> Config:
    """The saved config with the user's changes. Raises for any that would make another run."""
    facts, old = folder.facts, saved.flat()
    changes = _changes(request, saved, facts)

    def may_change(key: str) -> bool:
        if key in SCORING:
            return saved.train.select_by == "loss"
        return key in old and general_key(key).startswith(MAY_CHANGE)

    refused = [
        key
        for key, value in changes.items()
        if not may_change(key) and not (key in PATH_SETTINGS and redact(str(value)) == old[key])
    ]
    if bool(changes.get("tuning.teacher", saved.tuning.teacher)) != bool(saved.tuning.teacher):
        refused = [*dict.fromkeys([*refused, "tuning.teacher"])]  # Only its place may change.
    if refused == ["task"] and _task_for_data(request, saved) == saved.task:
        refused, changes["task"] = [], saved.task
    if refused:
        differences = ", ".join(f"{k} ({old.get(k)} there, {changes[k]} here)" for k in refused)
        raise UserError(
            f"{folder} is a run with other settings: {differences}. Choose another --out, "
            f"or resume it as it was, with {folder / CONFIG} as the config."
        )
    # Decoding settings go on top by themselves, so that asking for beams turns sampling off.
    decode = {key: changes.pop(key) for key in list(changes) if key.startswith("decode.")}
    config = saved.overridden(old | changes | _mesh(request, saved)).overridden(decode)
    for key, value in config.flat().items():
        if general_key(key) in SPLITS:
            check_not_redacted(value or "")
    if not _is_same_machine(saved, config, facts):
        config = with_automatic_choices(request, config)
    _report_kept(request, config, facts)
    return config


def _report_kept(request: Request, config: Config, facts: Mapping[str, Any]) -> None:
    fitted, stored = facts.get("fitted", {}), config.flat()
    asked = {key: value for key, value in request.settings.items() if key not in fitted}
    kept = {key: value for key, value in stored.items() if asked.get(key, value) != value}
    if kept:
        listed = " ".join(f"{key}={value}" for key, value in kept.items())
        log.info("These settings come from the run, not the config: %s", redact(listed))


def _changes(request: Request, saved: Config, facts: Mapping[str, Any]) -> dict[str, Any]:
    """The requested settings that differ both from the run's and from its first request's."""
    old, new = saved.flat(), request.settings
    keys = {"task", *request.user_keys}
    if _names_another_preset(request, saved, facts):
        keys |= {key for key in new if not _describes_machine(key)}
    if new.get("model.context") in (None, "auto"):
        keys.discard("model.context")
    before = old | facts.get("fitted", {})
    return {k: v for k, v in new.items() if k in keys and v not in (old.get(k), before.get(k))}


def _task_for_data(request: Request, saved: Config) -> str:
    """The task that a new run would get, since the data may select a variant of it."""
    names_data = request.config.data.train or request.config.data.corpora
    config = request.config if names_data else request.config.replace(data=saved.data)
    return config.suited_to_data().task


def _names_another_preset(request: Request, saved: Config, facts: Mapping[str, Any]) -> bool:
    """Whether the command names a different preset from the one that the run began with.

    Older runs do not record their preset. For those the answer is yes if the named preset has a
    different model from the run's, and another preset has the same.
    """
    if request.preset is None or "preset" in facts:
        return request.preset not in (None, facts.get("preset"))
    if request.config.model.recurrent and not saved.model.recurrent:
        return True
    requested = request.config.flat()
    contexts = ("model.context", "model.max_context")
    keys = [key for key in requested if key.startswith("model.") and key not in contexts]
    user_values = {key: requested[key] for key in keys if key in request.user_keys}

    def has_the_model(config: Config) -> bool:
        candidate, run = config.flat(), saved.flat()
        return all(candidate[key] == run[key] for key in keys if key not in user_values)

    if has_the_model(request.config):
        return False
    for preset in presets.summaries():
        with contextlib.suppress(UserError):  # The user's settings do not suit every preset.
            if has_the_model(load_config(preset, user_values | {"model.pretrained": None})):
                return True
    return False


def _mesh(request: Request, saved: Config) -> dict[str, Any]:
    """The run's mesh, unless the user gives another or it needs other devices."""
    saved_mesh, requested = (flatten(x.mesh.model_dump(), "mesh.") for x in (saved, request.config))
    user_keys, devices = requested.keys() & request.user_keys, jax.device_count()
    if all(requested[key] == saved_mesh[key] for key in user_keys):
        with contextlib.suppress(UserError):
            saved.mesh.sizes(devices)
            return saved_mesh
    if user_keys:
        return requested
    for key in ("mesh.tensor", "mesh.context", "mesh.expert"):  # as much of each as still fits
        requested[key] = math.gcd(saved_mesh[key], devices)
        devices //= requested[key]
    return requested


def _is_same_machine(saved: Config, config: Config, facts: Mapping[str, Any]) -> bool:
    return config.mesh == saved.mesh and facts.get("devices") in (None, _devices())


def with_automatic_choices(request: Request, config: Config) -> Config:
    defaults = Config().flat()
    return config.overridden({k: defaults[k] for k in DEVICE_CHOICES if k not in request.user_keys})


def earlier_choices(saved: Config, config: Config, folder: RunFolder) -> dict[str, Any]:
    """The values that `auto` took before on this machine. Resuming bit for bit needs them."""
    facts, old, new = folder.facts, saved.flat(), config.flat()
    choices = facts.get("choices", {}) if _is_same_machine(saved, config, facts) else {}
    return {key: value for key, value in choices.items() if old[key] == new[key] == "auto"}


def check_data(
    folder: RunFolder, fingerprints: Mapping[str, str], may_differ: Collection[str] = ()
) -> None:
    saved = folder.facts.get("fingerprints")
    if saved is None:
        copies = (checkpoint.fingerprints for checkpoint in checkpoints.readable(folder))
        saved = next(filter(None, copies), None)
    if saved is None:
        raise UserError(
            f"{folder / FACTS} is missing or damaged, so nothing tells whether this is the run's "
            f"data. Put it back, or start from the run with model.pretrained={folder} and another "
            "--out."
        )
    for key, fingerprint in saved.items():
        if general_key(key) not in may_differ and fingerprints.get(key) != fingerprint:
            raise UserError(
                f"{key} does not hold what {folder} was trained with. Give the same data, from "
                "any place, or choose another --out."
            )
