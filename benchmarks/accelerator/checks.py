"""Our side of each check. Usage: python -m benchmarks.accelerator.checks NAME. Prints JSON."""

import functools
import json
import os
import statistics
import sys
import sysconfig
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import transformer_jax as tj
from benchmarks.peers.stopwatch import time_calls
from benchmarks.step import Step
from transformer_jax.demo.grammar import sentence_pairs
from transformer_jax.hardware.compute import peak_flops
from transformer_jax.layers.attention import kernels as attention
from transformer_jax.layers.attention.kernels import self_test
from transformer_jax.models.blueprint import Blueprint
from transformer_jax.runs.planning import roofline

tj.tune_process()
ON_CPU = jax.default_backend() == "cpu"
SMALL = {"model.layers": 1, "model.width": 128, "model.heads": 2, "model.kv_heads": None}
SMALL |= {"model.feed_forward": 256, "model.context": 128, "data.vocabulary": 512}
TINY = SMALL | {"train.batch_size": 2, "compute.arithmetic": "gpu"} if ON_CPU else {}
STEPS = {
    "gpt2-124m": ("gpt2-124m", {"train.batch_size": 32}, None),
    "gpt2-124m, packed": ("gpt2-124m", {"train.batch_size": 32}, 400),
    "transformer-base, packed": ("transformer-base", {}, 28),
    "llama-1b": ("llama-1b", {"train.batch_size": 16}, None),
    "llama-1b, packed": ("llama-1b", {"train.batch_size": 16}, 600),
}
"""A preset, its settings, and the mean length of the documents that are packed in its rows."""
PROMPT_TOKENS, NEW_TOKENS = 32, 8 if ON_CPU else 128


def kernels(folder: Path) -> dict[str, Any]:
    """The largest error of each kernel's output and gradients, relative to the largest value."""
    compute = tj.load_config("gpt2-124m", TINY).how_to_compute(training=True)
    length, errors = 128 if ON_CPU else 1024, {}
    cases = {
        "causal": self_test.Case(64, True, True, False, False, False),
        "packed": self_test.Case(64, True, True, True, False, True),
        "padded, both ways": self_test.Case(128, False, False, True, False, False),
        "a packed window": self_test.Case(64, True, True, True, True, True),
    }
    for title, case in cases.items():
        heads = jax.ShapeDtypeStruct((2, length, 2, case.head_dim), compute.dtype)
        scoring = attention.Scoring(1.0, self_test.mask_of(case, length), compute=compute)
        for name in compute.platform.fused_attention:
            if not attention.FUSED[name].obstacle(heads, length, scoring):
                kernel = attention.FUSED[name].attend
                errors[f"{name}, {title}"] = self_test.error(kernel, case, compute, length)
        errors[f"blockwise, {title}"] = self_test.error(attention.blockwise, case, compute, length)
    return {"passed": all(error < self_test.TOLERANCE for error in errors.values()), **errors}


def steps(folder: Path) -> dict[str, Any]:
    """Training steps on one device, each beside its estimate."""

    def compiled(name: str) -> Step:
        preset, settings, document_tokens = STEPS[name]
        step = Step(preset, settings | TINY, document_tokens)
        if step.fit.fits:
            step.compile()
        return step

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ready = dict(zip(STEPS, pool.map(compiled, STEPS), strict=True))
    results: dict[str, Any] = {}
    for name, step in ready.items():
        if not step.fit.fits:
            results[name] = {"fits": False}
            continue
        step(3)
        count = 1 if ON_CPU else max(round(1 / step.fit.seconds), 2)  # about a second
        times = time_calls(functools.partial(step, count), 3)["seconds"]
        seconds, step.state = statistics.median(times) / count, None
        estimate = step.fit.seconds
        if step.trainer.compute.device.name == "h100":
            found = roofline.kernels(step.program.as_text())
            estimate = sum(kernel.seconds(roofline.H100) for kernel in found)
        peak, model = peak_flops(), step.trainer.task.setup.model
        results[name] = {
            "ms": 1e3 * seconds,
            "estimated_ms": 1e3 * estimate if peak else None,
            "tokens_per_second": step.tokens / seconds,
            "utilisation": peak and step.flops / seconds / peak,
            "gb": step.bytes() / 1e9,
            "estimated_gb": sum(step.fit.memory) / 1e9,
            "accumulate": step.fit.microbatches,
            "remat": step.fit.remat,
            "shape": _shape(model, step.trainer.task.vocabulary)
            | {"batch": len(step.batch["inputs"])},
        }
    return {"passed": True, **results}


def decoding(folder: Path) -> dict[str, Any]:
    """Greedy decoding with random weights, which are held as those of a loaded run are."""
    results: dict[str, Any] = {}
    for preset in ("gpt2-124m", "llama-1b"):
        config = tj.load_config(preset, TINY)
        compute, vocabulary = config.how_to_compute(training=False), config.data.vocabulary
        build = functools.partial(tj.LanguageModel, config.model, vocabulary, compute=compute)
        blueprint = Blueprint(lambda rngs, build=build: build(rngs=rngs))
        model = blueprint.merge(
            {
                name: 0.02 * jax.random.normal(jax.random.key(i), x.shape, compute.dtype)
                if x.ndim > 1
                else jnp.ones(x.shape)
                for i, (name, x) in enumerate(blueprint.shapes.items())
            }
        )
        for batch in (1, 64):
            prompts = np.ones((batch, PROMPT_TOKENS), np.int32)
            generate = functools.partial(tj.generate, model, prompts, max_new_tokens=NEW_TOKENS)
            timed = time_calls(lambda generate=generate: int(generate().lengths.sum()), 3)
            results[f"{preset}, batch {batch}"] = {
                "tokens_per_second": timed["outputs"] / statistics.median(timed["seconds"]),
                "first_call_seconds": timed["first"],
                "shape": _shape(config.model, vocabulary)
                | {"batch": batch, "prompt_tokens": PROMPT_TOKENS, "new_tokens": NEW_TOKENS},
            }
    return {"passed": True, **results}


def real_text(folder: Path) -> dict[str, Any]:
    """The whole of `train` and `load` for `gpt2-124m`, on the source files of Python's library."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[: 10 if ON_CPU else None]
    documents = (json.dumps({"text": path.read_text("utf-8")}) + "\n" for path in paths)
    (folder / "code.jsonl").write_text("".join(documents))
    settings = {"data.train": folder / "code.jsonl", "data.vocabulary": 8000}
    settings |= {"train.steps": 20 if ON_CPU else 100, "train.batch_size": 32 * jax.device_count()}
    settings |= {"model.vocabulary": None if ON_CPU else 50257, "decode.max_new_tokens": 16}
    run = tj.train("gpt2-124m", folder / "run", settings | TINY)
    rows = run.metrics
    return {
        "passed": rows[-1]["loss"] < rows[0]["loss"],
        "losses": [rows[0]["loss"], rows[-1]["loss"]],
        "tokens_per_second": statistics.median(row["tokens_per_second"] for row in rows[1:]),
        "sample": tj.load(run)("def "),
    }


def presets(folder: Path) -> dict[str, Any]:
    """`multi30k` and `shakespeare` in full, if TRANSFORMER_JAX_DATA names the data's folder."""
    if not (data := os.environ.get("TRANSFORMER_JAX_DATA")):
        return {"passed": True, "skipped": "TRANSFORMER_JAX_DATA is not set"}
    splits = {"data.train": "train", "data.valid": "val"}
    jobs = {
        "multi30k": {
            k: [f"{data}/multi30k/{v}.{x}" for x in ("en", "de")] for k, v in splits.items()
        },
        "shakespeare": {"data.train": f"{data}/tinyshakespeare/input.txt"},
    }
    results: dict[str, Any] = {}
    for preset, settings in jobs.items():
        began = time.perf_counter()
        arithmetic = {"compute.arithmetic": "gpu"} if ON_CPU else {}
        run = tj.train(preset, folder / preset, settings | arithmetic)
        results[preset] = run.scores | {"seconds": time.perf_counter() - began}
    passed = results["multi30k"]["bleu"] > 35 and results["shakespeare"]["loss"] < 1.88
    return {"passed": passed, **results}


def resume(folder: Path) -> dict[str, Any]:
    """A translator with dropout, trained in one go and in two."""
    pairs = "".join(f"{source}\t{target}\n" for source, target in sentence_pairs(500))
    (folder / "pairs.tsv").write_text(pairs, "utf-8")
    settings = SMALL | {"data.train": folder / "pairs.tsv", "train.batch_tokens": 512}
    settings |= {"optimizer.schedule": "constant", "compute.deterministic": True}
    settings |= {"decode.max_new_tokens": 8}
    train = functools.partial(tj.train, "translation")
    whole = train(folder / "whole", settings | {"train.steps": 20})
    train(folder / "parts", settings | {"train.steps": 10})
    parts = train(folder / "parts", settings | {"train.steps": 20})
    losses = [[row["loss"] for row in run.metrics] + [run.scores["loss"]] for run in (whole, parts)]
    return {"passed": losses[0] == losses[1] and losses[0][1] < losses[0][0], "losses": losses}


def _shape(model: tj.ModelConfig, vocabulary: int) -> dict[str, Any]:
    """What a peer needs to build the same model."""
    shape = model.model_dump(include={"layers", "width", "heads", "context"})
    shape |= {
        "kv_heads": model.num_kv_heads,
        "feed_forward": model.feed_forward_width,
        "vocabulary": vocabulary,
    }
    return shape | {"family": "llama" if model.gated else "gpt2"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = globals()[sys.argv[1]](Path(scratch))
    print(json.dumps(found | {"device": jax.devices()[0].device_kind}))
