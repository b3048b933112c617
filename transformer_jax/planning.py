"""What a config would cost on a mesh, without allocating the model or reading data."""

import dataclasses
import re
from typing import Any

import jax
import jax.numpy as jnp

from transformer_jax import sharding
from transformer_jax.config import Config, Overrides, Source, load_config
from transformer_jax.fitting import make_trainer
from transformer_jax.hardware import Compute
from transformer_jax.tasks.base import Batch, find_task
from transformer_jax.training import memory
from transformer_jax.training.evaluation import whole_rows
from transformer_jax.training.step import Trainer


def sketch(config: Config, devices: int, compute: Compute) -> tuple[Trainer, Batch]:
    """The trainer and its largest batch, as shapes on a mesh that need not exist."""
    config.check_mesh(devices, training=True)
    mesh = sharding.abstract_mesh(config.mesh, devices)
    task, batch = find_task(config.task).sketch(config, config.train.batch)
    rows = whole_rows(mesh, memory.rows_of(batch), config.train.microbatches)
    by_row = sharding.sharding(mesh, (rows,), ("batch",))
    placed = {
        name: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=by_row)
        for name, x in batch.items()
    }
    return make_trainer(config, task, config.train.steps or 1, mesh, compute), placed


def plan(
    config: Source | Config,
    overrides: Overrides | None = None,
    *,
    device: str | None = None,
    devices: int | None = None,
    hlo: str | None = None,
) -> dict[str, Any]:
    """Parameters, FLOPs a step, bytes a device and the sharding.

    More devices than this machine has are taken to be accelerators with bfloat16.
    """
    settings = load_config(config, overrides)
    compute, devices = settings.how_to_compute(training=True), devices or jax.device_count()
    if devices > jax.device_count():
        dtype = jnp.bfloat16 if settings.precision == "auto" else compute.dtype
        compute = dataclasses.replace(compute, dtype=dtype, target="tpu")
    trainer, batch = sketch(settings, devices, compute)
    work, rows = trainer.task.work(batch), memory.rows_of(batch)
    needed = memory.estimate(trainer, compute, batch, rows)
    return {
        "parameters": trainer.blueprint.parameters,
        "vocabulary": work.outputs,
        "devices": devices,
        "mesh": dict(trainer.mesh.shape),
        "precision": compute.dtype.__name__,
        "tokens_per_step": rows * work.tokens,
        "flops_per_step": rows * work.flops(),
        "bytes_per_device": {**needed._asdict(), "total": sum(needed)},
        "sharding": {
            re.sub(r"\.\d+\.", ".*.", name): {
                "shape": list(x.shape),
                "axes": [_axis_name(axis) for axis in x.sharding.spec],
                "shard": list(x.sharding.shard_shape(x.shape)),
            }
            for name, x in trainer.blueprint.placed(trainer.mesh).items()
        },
    }


def _axis_name(axis: str | tuple[str, ...] | None) -> str | None:
    return "+".join(axis) if isinstance(axis, tuple) else axis


def describe(plan: dict[str, Any]) -> str:
    """A plan as text."""
    mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())
    sizes = ", ".join(f"{part} {n / 1e9:,.2f}" for part, n in plan["bytes_per_device"].items())
    lines = [
        f"parameters   {plan['parameters']:,}, with a vocabulary of {plan['vocabulary']:,}",
        f"devices      {plan['devices']} ({mesh}), in {plan['precision']}",
        f"a step       {plan['tokens_per_step']:,} tokens, {plan['flops_per_step']:.3g} FLOPs",
        f"GB a device  {sizes} (activations are an estimate)",
        "",
    ]
    width = max(map(len, plan["sharding"]))
    for name, weight in plan["sharding"].items():
        shape, shard = (" x ".join(map(str, weight[key])) for key in ("shape", "shard"))
        axes = ", ".join(axis or "-" for axis in weight["axes"])
        lines.append(f"{name:{width}}  {shape:>14}  {axes:14}  {shard:>14} a device")
    return "\n".join(lines)
