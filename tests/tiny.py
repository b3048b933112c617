"""Tiny models and runs for the tests."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import transformer_jax as tj
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.models.blueprint import Blueprint
from transformer_jax.models.catalog import model_class
from transformer_jax.tasks.base import find_task

ROOT = Path(__file__).parent.parent
VOCABULARY = 11
DEFAULT_COMPILATION_CACHE = {
    "JAX_COMPILATION_CACHE_DIR": None,
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": None,
}
"""An `env` for `start` that leaves the cache to the product, as on a user's machine."""
SETTINGS = {
    "model.layers": 1,
    "model.width": 16,
    "model.heads": 2,
    "model.context": 32,
    "train.steps": 12,
    "train.batch_tokens": 256,
    "train.log_every": 2,
    "train.eval_every": 6,
    "data.vocabulary": 500,
    "data.max_skipped": 0.1,
    "decode.beams": 1,
    "decode.max_new_tokens": 8,
}
RECIPE = {
    "model.dropout": 0.1,
    "train.average": 0.97,
    "optimizer.learning_rate": 0.006,
    "optimizer.muon_ratio": 2.5,
    "optimizer.weight_decay": 0.1,
    "optimizer.warmup": 50,
}
"""For the presets that size themselves, so that runs of different lengths begin alike."""


def model(kind=tj.LanguageModel, vocabulary=VOCABULARY, compute=DEFAULT, **settings):
    """A model in which every weight is random, the biases and scales too."""
    config = tj.ModelConfig(**{"layers": 2, "width": 16, "heads": 4, "context": 32, **settings})
    blueprint = Blueprint(lambda rngs: kind(config, vocabulary, compute=compute, rngs=rngs))
    rng = np.random.default_rng(0)
    return blueprint.merge(
        {
            name: jax.device_put(np.float32(rng.normal(name.endswith("scale"), 0.3, shape.shape)))
            for name, shape in blueprint.shapes.items()
        }
    )


def ids(*shape, seed=0, vocabulary=VOCABULARY):
    return np.random.default_rng(seed).integers(0, vocabulary, shape).astype(np.int32)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def settings_for(preset):
    """`SETTINGS` without the keys that the preset's model would ignore, and so refuse."""
    config = tj.load_config(preset, {"model.pretrained": None})
    used = model_class(find_task(config.task).body, config.model).settings(config.model)
    settings = SETTINGS | (RECIPE if config.provisional else {})
    return {k: v for k, v in settings.items() if not k.startswith("model.") or k[6:] in used}


def train(preset, out, data, changes=None):
    return tj.train(preset, out, {"data.train": data, **settings_for(preset), **(changes or {})})


def arguments(preset, out, data, changes=None):
    settings = {
        "data.train": data,
        **SETTINGS,
        **(RECIPE if tj.load_config(preset).provisional else {}),
        **(changes or {}),
    }
    return ["train", preset, "--out", str(out), *(f"{k}={v}" for k, v in settings.items())]


def start(*args, devices=1, env=None, **options):
    """Python with the given arguments, in a new process. None in `env` unsets a variable."""
    env = {
        **os.environ,
        "JAX_NUM_CPU_DEVICES": str(devices),
        "PYTHONPATH": str(ROOT),
        **(env or {}),
    }
    env = {name: value for name, value in env.items() if value is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [sys.executable, *map(str, args)]
    return subprocess.Popen(command, env=env, text=True, cwd=ROOT, **(pipes | options))


def finish(process, status=0):
    """Its standard output and error, once it has ended as expected."""
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def rows(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return [(row["step"], row["loss"], row.get("valid_loss")) for row in rows(run)]


def latest_step(run):
    return max(int(p.name) for p in Path(run, "checkpoints").iterdir() if p.name.isdecimal())


def state_bits(run):
    """Every array of the latest checkpoint, read with Orbax alone."""
    import orbax.checkpoint as ocp

    path = Path(run, "checkpoints", str(latest_step(run)), "state")
    state = ocp.PyTreeCheckpointer().restore(path)
    return {name: np.asarray(x).tobytes() for name, x in state.items()}


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
