"""Checks and times this machine's GPU or TPU, without network or outside data.

It tests the attention kernels against the reference, trains and decodes, and checks that a resumed
run repeats an unbroken one. On a CPU it does all that at a tiny size.
"""

import argparse
import functools
import importlib.util
import json
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from benchmarks.measure import PEERS, machine, measure

SYNTHETIC = {"data.train": "synthetic", "train.accumulate": 1}
SMALL = {"model.layers": 1, "model.width": 128, "model.heads": 2, "model.context": 128}
SMALL |= {"data.vocabulary": 512, "decode.max_new_tokens": 8}


def kernels(folder: Path, tiny: bool) -> dict[str, Any]:
    """The largest error of each kernel's output and gradients, relative to the largest value."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    from transformer_jax import hardware
    from transformer_jax.layers import kernels as layer
    from transformer_jax.layers.masks import Mask

    length, dtype = 256 if tiny else 1024, hardware.choose_dtype("auto", 0, training=True)
    chance = np.random.default_rng(0)
    inputs = [jnp.asarray(chance.normal(size=(2, length, n, 64)), dtype) for n in (8, 2, 2)]
    segments = jnp.array([np.repeat([1, 2, 3, 0], length // 4), np.zeros(length)], jnp.int32)
    masks = {"causal": Mask(True), "packed": Mask(True, segments, segments)}
    masks["padded"] = Mask(False, key_segments=jnp.minimum(segments, 1))

    def run(mask: Mask, compute: hardware.Compute) -> list[np.ndarray]:
        def attend(*x: jax.Array) -> jax.Array:
            return layer.attend(*x, layer.Scoring(0.125, mask, compute=compute)).astype("float32")

        gradients = jax.jit(jax.grad(lambda *x: jnp.sin(attend(*x)).sum(), (0, 1, 2)))(*inputs)
        return [np.asarray(x, np.float32) for x in (jax.jit(attend)(*inputs), *gradients)]

    chosen, reason = layer.choose(
        inputs[0].shape, length, layer.Scoring(1, compute=hardware.Compute(dtype))
    )
    errors = {}
    for case, mask in masks.items():
        expected = run(mask, hardware.Compute(attention="dense"))
        for name in sorted({chosen, "blockwise"}):
            found = zip(run(mask, hardware.Compute(dtype, name)), expected, strict=True)
            errors[f"{name}, {case}"] = float(
                np.max([abs(a - b).max() / abs(b).max() for a, b in found])
            )
    passed = all(error < 0.03 for error in errors.values())
    return {"passed": passed, "chosen": chosen, "reason": reason, "errors": errors}


def training(folder: Path, tiny: bool) -> dict[str, Any]:
    """The speed of `gpt2-124m`, in training and in decoding."""
    import jax

    import transformer_jax as tj

    settings = SYNTHETIC | {"train.steps": 40, "train.batch_size": 8 * jax.device_count()}
    settings |= {"decode.max_new_tokens": 64, "compute.scan": True} | (SMALL if tiny else {})
    run = tj.train("gpt2-124m", folder / "gpt2", settings)
    rows, memory = run.metrics[1:], jax.local_devices()[0].memory_stats() or {}
    result = {
        key: statistics.median(row[key] for row in rows) if key in rows[0] else None
        for key in ("tokens_per_second", "flops_per_second", "utilisation")
    }
    result["device_peak_gb"] = memory.get("peak_bytes_in_use", 0) / 1e9 or None

    loaded = tj.load(run)
    for batch in (1, 64):
        prompts = jax.numpy.ones((batch, 8), "int32")
        for _ in range(2):  # The first call compiles.
            began = time.perf_counter()
            tokens = int(tj.generate(loaded.model, prompts, max_new_tokens=64).lengths.sum())
        result[f"decoded_per_second_at_batch_{batch}"] = tokens / (time.perf_counter() - began)
    config = loaded.config
    shape = config.model.model_dump(include={"layers", "width", "heads", "context"})
    shape |= {"vocabulary": config.data.vocabulary, "batch": 8}
    return {"passed": True, **result, "devices": jax.device_count(), "shape": shape}


def resume(folder: Path, tiny: bool) -> dict[str, Any]:
    """A translator with dropout, trained in one go and in two."""
    import transformer_jax as tj
    from transformer_jax.demo.grammar import sentence_pairs

    (folder / "pairs.tsv").write_text(
        "".join(f"{a}\t{b}\n" for a, b in sentence_pairs(500)), "utf-8"
    )
    settings = SMALL | {"data.train": folder / "pairs.tsv", "train.batch_tokens": 512}
    settings |= {"optimizer.schedule": "constant", "compute.deterministic": True}
    train = functools.partial(tj.train, "translation")
    whole = train(folder / "whole", settings | {"train.steps": 20})
    train(folder / "parts", settings | {"train.steps": 10})
    parts = train(folder / "parts", settings | {"train.steps": 20})
    losses = [[row["loss"] for row in run.metrics] + [run.scores["loss"]] for run in (whole, parts)]
    return {"passed": losses[0] == losses[1] and losses[0][1] < losses[0][0], "losses": losses}


def ours() -> dict[str, Any]:
    import jax

    results: dict[str, Any] = {"device": jax.devices()[0].device_kind}
    with tempfile.TemporaryDirectory() as folder:
        for check in (kernels, training, resume):
            try:
                results[check.__name__] = check(Path(folder), jax.default_backend() == "cpu")
            except Exception as error:  # The other checks are still worth their figures.
                traceback.print_exc()
                results[check.__name__] = {"passed": False, "error": str(error)[:500]}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="the JSON file to write")
    parser.add_argument("--peer-python", help="a Python that has PyTorch, if this one has not")
    args = parser.parse_args()
    if args.out is None:
        print(json.dumps(ours()))
        return
    # Each side has the device to itself, in a process of its own.
    run = measure(sys.executable, "-m", __spec__.name)
    results = json.loads(run.output.splitlines()[-1]) | {"host_peak_gb": run.peak_gb}
    results["machine"], trained = machine(), results["training"]
    args.out.write_text(json.dumps(results, indent=2))
    peer = args.peer_python or (importlib.util.find_spec("torch") and sys.executable)
    if peer and trained["passed"] and not results["device"].startswith("TPU"):
        told = json.loads(
            measure(peer, PEERS / "compiled_gpt.py", json.dumps(trained["shape"])).output
        )
        ours_a_device = trained["tokens_per_second"] / trained["devices"]
        results["torch_compile"] = told | {"our_ratio": ours_a_device / told["tokens_per_second"]}
        args.out.write_text(json.dumps(results, indent=2))
    print(args.out.read_text())
    if failed := [
        name for name in ("kernels", "training", "resume") if not results[name]["passed"]
    ]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
