"""A whole run's settings: a preset or YAML file, under the user's dotted overrides."""

import fnmatch
import functools
import io
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from transformer_jax.config import finetuning, presets, sizing
from transformer_jax.data.config import CorpusConfig, general_key
from transformer_jax.data.io import hub
from transformer_jax.data.io.files import split_paths
from transformer_jax.data.pipeline.survey import DataSize
from transformer_jax.errors import UserError, suggest
from transformer_jax.hardware.compute import Compute, ComputeConfig, Precision
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.models.catalog import refuse_ignored
from transformer_jax.models.splitting import check_splits
from transformer_jax.sharding import RULES, MeshConfig
from transformer_jax.tasks.base import Setup, find_task
from transformer_jax.training.config import TrainConfig
from transformer_jax.training.optimizer import OptimizerConfig
from transformer_jax.training.run_folder import check_version
from transformer_jax.utils.settings import flatten
from transformer_jax.utils.storage import absolute
from transformer_jax.utils.yaml_files import MOST_BYTES, read_yaml

Overrides = Mapping[str, Any]
Source = str | os.PathLike[str]

SPLITS = ("data.train", "data.valid", "data.test", "train.benchmarks")
CORPORA = "data.corpora"
MODELS = ("data.tokenizer", "model.pretrained", "tuning.teacher")
PATH_SETTINGS = (*SPLITS, *MODELS, "data.cache")
ALTERNATIVES = sizing.LENGTH, sizing.BATCH
"""Of each group, setting one unsets the others."""
RESETS = {
    "data.train": ("data.valid", "data.test"),
    "data.test": ("data.corpora.*.test",),
    "model.layers": ("model.decoder_layers",),
    "model.context": ("model.max_context", "model.train_length"),
}
"""Setting a key resets these others, where they come from a preset or an earlier file."""
DUMP_SETTINGS = 50
"""A file with this many model settings is a dump of a whole config, and chooses none of them."""


class Config(Setup):
    """All [settings](settings.md) of a run, in sections. `load_config` makes one.

    Example:
        config = tj.Config(task="language-model", model={"layers": 2})
    """

    precision: Precision = "auto"
    """The type of the operands of matrix products. `int8` is for predict and evaluate."""
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    compute: ComputeConfig = ComputeConfig()
    provisional: str = ""
    """The settings that `model.size` will choose again once it knows the data and the devices."""

    @pydantic.field_validator("task")
    @classmethod
    def _canonical_name(cls, name: str) -> str:
        return find_task(name).name

    def suited_to_data(self) -> "Config":
        """The config with the variant of its task that suits the training data."""
        return self.replace(task=find_task(self.task).variant(self.data).name)

    def sized(self, data: DataSize | None, machine: sizing.Machine) -> "Config":
        """The config with the final values of the settings that `model.size` chooses."""
        return _build(_with_sizes(self.flat(), data, machine) | {"provisional": ""})

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump())

    def overridden(self, overrides: Overrides | None) -> "Config":
        return _build(_overlay(self.flat(), overrides or {}))

    def how_to_compute(self, *, training: bool) -> Compute:
        return self.compute.resolve(self.precision, self.model.widest, training=training)

    def check_mesh(self, devices: int, *, training: bool) -> None:
        mesh, size = self.mesh.sizes(devices), self.train.batch_size
        check_splits(self.model, find_task(self.task).body, mesh, training)
        axes = [axis for axis in RULES["batch"] if axis != "expert" or mesh[axis] > 1]
        if training and size and size % (parts := math.prod(mesh[axis] for axis in axes)):
            named = ", ".join(f"mesh.{axis}={mesh[axis]}" for axis in axes)
            raise UserError(
                f"The mesh splits a batch {parts} ways ({named}), which does not divide "
                f"train.batch_size={size}. train.batch_size={size + -size % parts} would fit."
            )


class _Layer(NamedTuple):
    """The settings of one preset, file or set of overrides."""

    settings: dict[str, Any]
    by_user: bool
    """Otherwise it is a preset, or a config that is already resolved."""
    resolved: bool = False
    """A complete config, such as a run's, to which nothing need be derived."""


def load_config(source: Source | Config, overrides: Overrides | None = None) -> Config:
    """Builds a config. An unknown key is refused, and so is one that the model would ignore.

    What follows from `model.pretrained` overrides a preset, and the user's settings override both.

    Args:
        source: A preset's name, a YAML file or another config.

    Example:
        config = tj.load_config("translation", {"model.layers": 6})
    """
    layers = (
        [_Layer(source.flat(), False, True)]
        if isinstance(source, Config)
        else _read(os.fspath(source))
    )
    layers.append(_Layer(flatten(overrides or {}), by_user=True))
    merged = _merge(layer.settings for layer in layers)
    by_user = [layer.settings for layer in layers if layer.by_user]
    start = merged.get("model.pretrained")
    if start and not any(
        x.resolved and x.settings.get("model.pretrained") == start for x in layers
    ):
        preset = _merge(layer.settings for layer in layers if not layer.by_user)
        preset = {key: value for key, value in preset.items() if not key.startswith("decode.")}
        merged = _merge([preset, finetuning.derived_settings(merged, _merge(by_user)), *by_user])
    if "model.context" not in merged:
        merged.setdefault("model.max_context", finetuning.MAX_CONTEXT)
    config = _build(_with_sizes(merged, None, sizing.LAPTOP))
    chosen = [x for x in by_user if len(_section(x, "model")) < DUMP_SETTINGS]
    refuse_ignored(find_task(config.task).body, config.model, _merge(chosen))
    return config


def user_settings(source: Source | Config, overrides: Overrides | None = None) -> dict[str, Any]:
    """The settings that the user gave, as opposed to those of a preset or a default."""
    layers = [] if isinstance(source, Config) else _read(os.fspath(source))
    explicit = [source.flat()] if isinstance(source, Config) else []
    explicit += [layer.settings for layer in layers if layer.by_user or layer.resolved]
    return _merge([*explicit, flatten(overrides or {})])


def _read(source: str, seen: tuple[str, ...] = ()) -> list[_Layer]:
    if source in seen:
        raise UserError(f"{source} extends itself. Remove that `extends` line.")
    is_file = os.path.isfile(source)
    try:
        with open(source, "rb") if is_file else io.BytesIO(presets.text(source).encode()) as file:
            settings = read_yaml(file.read(MOST_BYTES + 1), source)
    except OSError as error:
        raise UserError(f"Could not read {source}: {error}. Check its permissions.") from None
    if not isinstance(settings, dict):
        raise UserError(f"{source} holds no settings. `transformer-jax presets NAME` prints some.")
    resolved = "format_version" in settings
    check_version(settings.pop("format_version", 1), source)
    below = []
    if base := settings.pop("extends", None):
        beside = Path(source).parent / str(base)
        found = is_file and beside.is_file()
        below = _read(os.path.abspath(beside) if found else str(base), (*seen, source))
    return [*below, _Layer(flatten(settings), is_file and not resolved, resolved)]


def _merge(layers: Iterable[Overrides]) -> dict[str, Any]:
    return functools.reduce(_overlay, layers, {})


def _overlay(below: Mapping[str, Any], above: Overrides) -> dict[str, Any]:
    changes = {_with_split(key): value for key, value in flatten(above).items()}
    corpora = {key.split(".")[2] for key in changes if key.startswith(f"{CORPORA}.")}
    names = [name for name in Config.names() if name != CORPORA]
    names += [f"{CORPORA}.{c}.{key}" for c in corpora or ["NAME"] for key in CorpusConfig.names()]
    sections = {name.partition(".")[0] for name in names if "." in name} | {CORPORA}
    merged = dict(below)
    for key in changes.keys() & RESETS.keys():
        reset = {name for pattern in RESETS[key] for name in fnmatch.filter(merged, pattern)}
        merged = {name: value for name, value in merged.items() if name not in reset}
    for key, value in changes.items():
        if key in sections and value is None:  # a heading with nothing under it
            continue
        if key not in names:
            raise UserError(f"There is no setting {key}. {suggest(key, _candidates(key, names))}")
        for pair in ALTERNATIVES:
            if key in pair and value is not None:
                merged |= dict.fromkeys(pair)
        is_path = general_key(key) in PATH_SETTINGS
        merged[key] = _absolute(general_key(key), value) if is_path and value else value
    if "provisional" not in changes and (keys := _left_to_sizing(merged, changes)) is not None:
        merged["provisional"] = ",".join(keys)
    if options := _section(changes, "decode"):
        decode = DecodeConfig(**_section(below, "decode")).updated(**options)
        merged |= flatten(decode.model_dump(), "decode.")
    return merged


def _left_to_sizing(merged: Mapping[str, Any], changes: Overrides) -> list[str] | None:
    """`model.size` takes over the settings from before it, but not those beside or after it."""
    if "model.size" in changes:
        keys = list(sizing.CHOSEN) if changes["model.size"] else []
    elif merged.get("provisional"):
        keys = merged["provisional"].split(",")
    else:
        return None
    given = {key for group in ALTERNATIVES if any(map(changes.get, group)) for key in group}
    return [key for key in keys if key not in changes and key not in given]


def _with_sizes(
    flat: Mapping[str, Any], data: DataSize | None, machine: sizing.Machine
) -> dict[str, Any]:
    if not flat.get("provisional"):
        return dict(flat)
    keys = flat["provisional"].split(",")
    fixed = {key: _typed(key, value) for key, value in flat.items() if key not in keys}
    is_auto = fixed["model.size"] == "auto"
    data = data or (sizing.SMALL_CORPUS if is_auto else sizing.ENDLESS_CORPUS)
    has_encoder = find_task(fixed.get("task", "translation")).body == "encoder-decoder"
    return {**flat, **sizing.choose(fixed, keys, data, machine, has_encoder=has_encoder)}


def _typed(key: str, value: Any) -> Any:
    """A setting's value as its section would hold it, before the others are known."""
    section, _, name = key.partition(".")
    if key not in sizing.READ:
        return value
    return Config.model_fields[section].default.typed(name, value, f"{section}.")


def _with_split(key: str) -> str:
    """`data.corpora.NAME` is short for `data.corpora.NAME.train`."""
    return f"{key}.train" if key.rpartition(".")[0] == CORPORA else key


def _candidates(key: str, names: list[str]) -> list[str]:
    """The settings worth offering for a wrong one: those of its section, if it names one."""
    section, _, rest = key.partition(".")
    same_name = [name for name in names if name.endswith(f".{rest or section}")]
    return same_name or [name for name in names if name.startswith(f"{section}.")] or names


def _absolute(key: str, value: Any) -> str:
    """A path that means the same from any directory. Two paths stand for `SOURCE,TARGET`."""
    if isinstance(value, list | tuple):
        return ",".join(map(absolute, map(str, value)))
    value = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if key not in SPLITS:
        return value if key in MODELS and hub.is_name(value) else absolute(value)
    if value == "synthetic" or value.startswith("tfds:"):
        return value
    return ",".join(absolute(path) for path in split_paths(value) if path)


def _section(flat: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {
        key.partition(".")[2]: value for key, value in flat.items() if key.startswith(name + ".")
    }


def _build(flat: Mapping[str, Any]) -> Config:
    return Config(**_nested(flat))


def _nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    sections = dict.fromkeys(key.partition(".")[0] for key in flat if "." in key)
    plain = {key: value for key, value in flat.items() if "." not in key}
    return plain | {name: _nested(_section(flat, name)) for name in sections}
