"""A whole run's settings: a preset or YAML file, under the user's dotted overrides."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import pydantic
import yaml

from transformer_jax import hardware, presets
from transformer_jax.data import hub
from transformer_jax.data.files import split_places
from transformer_jax.decoding.config import DecodeConfig
from transformer_jax.errors import UserError, suggest
from transformer_jax.hardware import Compute, ComputeConfig, Precision
from transformer_jax.sharding import MeshConfig, divisors
from transformer_jax.storage import absolute
from transformer_jax.tasks.base import Setup, find_task
from transformer_jax.training.config import TrainConfig
from transformer_jax.training.optimizer import OptimizerConfig
from transformer_jax.training.run_folder import check_version

Overrides = Mapping[str, Any]
Source = str | os.PathLike[str]

SPLITS = ("data.train", "data.valid", "data.test")
PLACES = (*SPLITS, "data.tokenizer", "data.cache")
RIVALS = (("train.steps", "train.epochs"), ("train.batch_size", "train.batch_tokens"))
"""Of each pair, the one given last decides."""
DROPS = {"data.train": ("data.valid", "data.test"), "model.layers": ("model.decoder_layers",)}
"""Giving the key drops what the config underneath says of the others."""


class Config(Setup):
    precision: Precision = "auto"
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    mesh: MeshConfig = MeshConfig()
    compute: ComputeConfig = ComputeConfig()

    @pydantic.model_validator(mode="after")
    def _known_task(self) -> Self:
        find_task(self.task)
        return self

    def flat(self) -> dict[str, Any]:
        return flatten(self.model_dump())

    def overridden(self, overrides: Overrides | None) -> "Config":
        return _build(_overlay(self.flat(), overrides or {}))

    def how_to_compute(self, *, training: bool) -> Compute:
        dtype = hardware.choose_dtype(self.precision, self.model.width, training=training)
        return Compute(dtype, self.compute.attention, self.compute.scan, self.compute.remat)

    def check_mesh(self, devices: int, *, training: bool) -> None:
        data, fsdp, tensor = self.mesh.shape(devices)
        model, size = self.model, self.train.batch_size
        heads = "model.kv_heads" if model.kv_heads else "model.heads"
        for axis, parts, what, number in (
            ("mesh.tensor", tensor, heads, model.groups),
            ("mesh.tensor", tensor, "model.feed_forward", model.hidden),
            ("mesh.fsdp", fsdp, "model.width", model.width),
        ):
            if number % parts:
                fitting = divisors(math.gcd(number, devices))
                raise UserError(
                    f"{axis}={parts} does not divide {what}={number}. "
                    f"On {devices} devices {axis} can be {fitting}."
                )
        if training and size and size % (data * fsdp):
            raise UserError(
                f"The mesh splits a batch {data * fsdp} ways (mesh.data={data}, mesh.fsdp={fsdp}), "
                f"which does not divide train.batch_size={size}. "
                f"train.batch_size={size + -size % (data * fsdp)} would fit."
            )


def load_config(source: Source | Config, overrides: Overrides | None = None) -> Config:
    """`source` is a YAML file or a preset's name."""
    below = source.flat() if isinstance(source, Config) else _read(os.fspath(source))
    return _build(_overlay(below, overrides or {}))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        flat |= flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat


def _read(source: str, seen: tuple[str, ...] = ()) -> dict[str, Any]:
    if source in seen:
        raise UserError(f"{source} extends itself. Remove that `extends` line.")
    try:
        content = Path(source).read_bytes() if os.path.isfile(source) else presets.text(source)
        settings = yaml.safe_load(content)
    except (yaml.YAMLError, OSError) as error:
        raise UserError(
            f"Could not read {source} as YAML: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(settings, dict):
        raise UserError(f"{source} holds no settings. `transformer-jax presets NAME` prints some.")
    check_version(settings.pop("format_version", 1), source)
    below = {}
    if base := settings.pop("extends", None):
        beside = Path(source).parent / str(base)
        below = _read(os.path.abspath(beside) if beside.is_file() else str(base), (*seen, source))
    return _overlay(below, settings)


def _overlay(below: Mapping[str, Any], above: Overrides) -> dict[str, Any]:
    known, given = Config.names(), flatten(above)
    sections = {name.partition(".")[0] for name in known if "." in name}
    merged = dict(below)
    for key in given.keys() & DROPS.keys():
        merged |= dict.fromkeys(DROPS[key])
    for key, value in given.items():
        if key in sections and value is None:  # a heading with nothing under it
            continue
        if key not in known:
            raise UserError(f"There is no setting {key}. {suggest(key, _near(key, known))}")
        for pair in RIVALS:
            if key in pair and value is not None:
                merged |= dict.fromkeys(pair)
        merged[key] = _anchored(key, value) if key in PLACES and value else value
    if asked := _section(given, "decode"):
        decode = DecodeConfig(**_section(below, "decode")).updated(**asked)
        merged |= flatten(decode.model_dump(), "decode.")
    return merged


def _near(key: str, known: list[str]) -> list[str]:
    """The settings worth offering for a wrong one: those of its section, if it names one."""
    section, _, rest = key.partition(".")
    same_name = [name for name in known if name.endswith(f".{rest or section}")]
    return same_name or [name for name in known if name.startswith(f"{section}.")] or known


def _anchored(key: str, value: Any) -> str:
    """A place that means the same from any directory. Two paths stand for `SOURCE,TARGET`."""
    if isinstance(value, list | tuple):
        return ",".join(map(absolute, map(str, value)))
    value = str(value)
    if key not in SPLITS:
        return value if key == "data.tokenizer" and hub.is_name(value) else absolute(value)
    if value == "synthetic" or value.startswith("tfds:"):
        return value
    return ",".join(absolute(place) for place in split_places(value) if place)


def _section(flat: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {
        key.partition(".")[2]: value for key, value in flat.items() if key.startswith(name + ".")
    }


def _build(flat: Mapping[str, Any]) -> Config:
    sections = {key.partition(".")[0] for key in flat if "." in key}
    plain: dict[str, Any] = {key: value for key, value in flat.items() if "." not in key}
    plain |= {name: _section(flat, name) for name in sections}
    return Config(**plain)
