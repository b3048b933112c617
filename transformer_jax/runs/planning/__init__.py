"""What a config would cost on a mesh, without allocating the model or reading data."""

import collections
import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from transformer_jax import sharding
from transformer_jax.config import sizing
from transformer_jax.config.schema import Config, Overrides, Source, load_config
from transformer_jax.errors import UserError
from transformer_jax.hardware import devices as known
from transformer_jax.hardware.devices import Device
from transformer_jax.runs.fitting import Fit, Fitter
from transformer_jax.runs.planning import h100, roofline
from transformer_jax.tasks.base import REFERENCE, Batch, find_task
from transformer_jax.training import memory
from transformer_jax.training.config import TrainConfig
from transformer_jax.training.evaluation import padded_rows
from transformer_jax.training.step import Trainer
from transformer_jax.utils.storage import writing

METHODS = {
    "compiler": "XLA compiled the step. Its memory is XLA's own, and its time is an estimate.",
    "formulas": "formulas, which are rough. --device h100 with the extra `cuda` compiles the step.",
}


class Sketch(NamedTuple):
    """A trainer and its largest batch, as shapes on devices that need not be here."""

    fitter: Fitter
    fit: Fit
    trainer: Trainer
    batch: Batch


def sketch(config: Config, device: Device, count: int, *, compilable: bool = False) -> Sketch:
    """With `compilable`, the devices are the CUDA plug-in's stand-ins for H100s."""
    config.check_mesh(count, training=True)
    compute = config.compute.resolve(
        config.precision, config.model.widest, training=True, target=device
    )
    task, batch = find_task(config.task).sketch(config, config.train.batch)
    capacity = psutil.virtual_memory().total if device is known.CPU else device.usable_bytes
    rows = memory.rows_of(batch)
    fitter = Fitter(config, task, compute, task.work(batch), rows, count, capacity)
    fit = fitter.best()
    mesh: sharding.AnyMesh = sharding.abstract_mesh(fit.mesh, count)
    if compilable:
        mesh = sharding.make_mesh(fit.mesh, h100.devices(count))
    rows = padded_rows(mesh, rows, fit.microbatches)
    by_row = sharding.sharding(mesh, (rows,), ("batch",))
    shapes = {
        name: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype, sharding=by_row)
        for name, x in batch.items()
    }
    return Sketch(fitter, fit, fitter.trainer(fit, config.train.steps or 1, mesh), shapes)


def plan(
    config: Source | Config,
    overrides: Overrides | None = None,
    *,
    device: str | None = None,
    devices: int | None = None,
    hlo: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Returns what a run would need, without its data or its devices. No accelerator starts.

    The result has `parameters`, `mesh`, `bytes_per_device`, `fits`, `tokens_per_step`,
    `flops_per_step` and `sharding`, and the estimates `step_seconds`, `tokens_per_second` and
    `hours`.

    Args:
        device: A name such as `h100`, `t4` or `v5e`. By default, this machine's. For `h100`, with
            the extra `cuda`, the real step is compiled.
        devices: How many there are.
        hlo: A file for the text of the compiled step.

    Example:
        fits = tj.plan("gpt2-124m", device="v5e", devices=8)["fits"]
    """
    settings = load_config(config, overrides)
    target, count = _devices(device, devices)
    if settings.provisional:
        settings = settings.sized(None, sizing.machine_of(target, count))
    compilable = device is not None and target.name == "h100" and h100.has_compiler()
    if hlo and not compilable:
        raise UserError("--hlo needs --device h100, and the compiler of the extra `cuda`.")
    step = sketch(settings, target, count, compilable=compilable)
    fitter, fit, trainer, _ = step
    tokens = fitter.rows * fitter.work.tokens
    figures = _by_formula(step)
    if compilable and (fit.fits or hlo):
        figures |= _by_compiler(step, hlo)
    seconds, shapes = figures["step_seconds"], trainer.blueprint.sharded_shapes(trainer.mesh)
    steps = _steps(settings.train, tokens, seconds)
    return {
        "parameters": sum(x.size for name, x in shapes.items() if not name.startswith(REFERENCE)),
        "vocabulary": fitter.work.outputs,
        "device": target.name,
        "devices": count,
        "mesh": dict(trainer.mesh.shape),
        "precision": trainer.compute.dtype.__name__,
        "accumulate": fit.microbatches,
        "remat": fit.remat,
        "tokens_per_step": tokens,
        "flops_per_step": fitter.rows * fitter.work.flops(),
        **figures,
        "advice": None if figures["fits"] else fitter.advice(),
        "capacity": fitter.capacity,
        "tokens_per_second": seconds and tokens / seconds,
        "steps": steps,
        "tokens": steps and steps * tokens,
        "hours": steps and seconds and steps * seconds / 3600,
        "sharding": {
            re.sub(r"\.\d+\.", ".*.", name): {
                "shape": list(x.shape),
                "axes": [_axis_name(axis) for axis in x.sharding.spec],
                "shard": list(x.sharding.shard_shape(x.shape)),
            }
            for name, x in shapes.items()
        },
    }


def _steps(train: TrainConfig, step_tokens: int, step_seconds: float | None) -> int | None:
    """The run's length, where it follows without reading the data or timing a step."""
    if train.minutes:
        return math.ceil(60 * train.minutes / step_seconds) if step_seconds else None
    return math.ceil(train.tokens / step_tokens) if train.tokens else train.steps


def _devices(name: str | None, count: int | None) -> tuple[Device, int]:
    """Several devices of no given kind, on a machine that has none, are taken to be TPUs."""
    if name:
        return known.by_name(name), count or 1
    device, here = known.attached() or (known.CPU, known.cpu_count())
    count = count or here
    return (known.by_name("v5e") if device is known.CPU and count > here else device), count


def _by_formula(step: Sketch) -> dict[str, Any]:
    fitter, fit, trainer, _ = step
    return {
        "method": "formulas",
        "bytes_per_device": {**fit.memory._asdict(), "total": sum(fit.memory)},
        "fits": fit.fits,
        "attention_kernel": fitter.work.attention_kernel(fitter.work.tokens, trainer.compute)[0],
        "step_seconds": fit.seconds if trainer.compute.device.teraflops else None,
    }


def _by_compiler(step: Sketch, hlo: str | os.PathLike[str] | None) -> dict[str, Any]:
    text, buffers = h100.compile(step.trainer.train_step, step.trainer.abstract_state, step.batch)
    if hlo:
        with writing(os.fspath(hlo)):
            Path(hlo).write_text(text, "utf-8")
    kinds: dict[str, dict[str, float]] = collections.defaultdict(collections.Counter)  # type: ignore[arg-type]
    for kernel in roofline.kernels(text):
        kinds[kernel.kind]["launches"] += kernel.launches
        kinds[kernel.kind]["bytes"] += kernel.bytes
        kinds[kernel.kind]["seconds"] += kernel.seconds(roofline.H100)
    exchange = kinds.pop("communication", {})
    computing = sum(kind["seconds"] for kind in kinds.values())
    state = step.fit.memory.weights + step.fit.memory.optimizer
    # Without a card, cuDNN cannot be asked for the size of its workspace.
    mesh, work = step.trainer.mesh, step.fitter.work
    rows = memory.rows_of(step.batch) // (sharding.shards(mesh, "batch") * step.fit.microbatches)
    workspace = rows * work.workspace_bytes(step.trainer.compute)
    total = buffers + workspace // sharding.shards(mesh, "attending")
    return {
        "method": "compiler",
        "bytes_per_device": {
            "weights": step.fit.memory.weights,
            "optimizer": step.fit.memory.optimizer,
            "temporary": total - state,
            "total": total,
        },
        "fits": total <= step.fitter.capacity,
        "kernels": {name: dict(kind) for name, kind in kinds.items()},
        "bytes_exchanged": exchange.get("bytes", 0),
        "step_seconds": max(computing, exchange.get("seconds", 0)),
    }


def _axis_name(axis: str | tuple[str, ...] | None) -> str | None:
    return "+".join(axis) if isinstance(axis, tuple) else axis


def describe(plan: dict[str, Any]) -> str:
    """A plan as text."""
    mesh = ", ".join(f"{axis} {size}" for axis, size in plan["mesh"].items())
    sizes = ", ".join(f"{part} {n / 1e9:,.2f}" for part, n in plan["bytes_per_device"].items())
    lines = [
        f"parameters   {plan['parameters']:,}, with a vocabulary of {plan['vocabulary']:,}",
        f"devices      {plan['devices']} x {plan['device']} ({mesh}), in {plan['precision']}",
        f"a step       {plan['tokens_per_step']:,} tokens, {plan['flops_per_step']:.3g} FLOPs, "
        f"with train.accumulate={plan['accumulate']} compute.remat={str(plan['remat']).lower()}",
        f"GB a device  {sizes}, of {plan['capacity'] / 1e9:,.1f}",
        f"attention    {plan['attention_kernel']}",
    ]
    for name, kind in plan.get("kernels", {}).items():
        lines.append(
            f"kernels      {kind['launches']:,} for {name}: {kind['seconds'] * 1e3:,.1f} ms, "
            f"{kind['bytes'] / 1e9:,.1f} GB moved"
        )
    if "bytes_exchanged" in plan:
        lines.append(f"exchanged    {plan['bytes_exchanged'] / 1e9:,.1f} GB a device and step")
    if plan["step_seconds"]:
        lines.append(
            f"estimate     {plan['step_seconds'] * 1e3:,.1f} ms a step, "
            f"{plan['tokens_per_second']:,.0f} tokens a second"
        )
    if plan["hours"]:
        lines.append(f"the run      {plan['tokens']:,} tokens in about {plan['hours']:,.1f} hours")
    lines.append(f"method       {METHODS[plan['method']]}")
    if not plan["fits"]:
        lines.append(f"It does not fit. {plan['advice']}")
    lines.append("")
    width = max(map(len, plan["sharding"]))
    for name, weight in plan["sharding"].items():
        shape, shard = (" x ".join(map(str, weight[key])) for key in ("shape", "shard"))
        axes = ", ".join(axis or "-" for axis in weight["axes"])
        lines.append(f"{name:{width}}  {shape:>14}  {axes:14}  {shard:>14} a device")
    return "\n".join(lines)
