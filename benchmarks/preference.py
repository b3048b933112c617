"""A short DPO run with LoRA: its held-out scores and size, and its adapter under TRL and peft.

python -m benchmarks.preference instruction-data-with-preference.json --out runs/dpo \\
    --peer-python .venv-peers/bin/python
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

import transformer_jax as tj
from benchmarks.measure import PEERS, measure

SETTINGS = {
    "model.pretrained": "HuggingFaceTB/SmolLM2-135M-Instruct",
    **{"model.lora_rank": 8, "train.steps": 50, "train.batch_tokens": 512, "data.holdout": 0.1},
    "decode.max_new_tokens": 32,
}
BATCH = 8


def beside_peers(run: Path, python: str, folder: Path) -> dict[str, Any]:
    """Both sides compute in float32, on the first held-out rows."""
    lines = (run / "held-out.jsonl").read_bytes().splitlines(keepends=True)[:BATCH]
    (folder / "batch.jsonl").write_bytes(b"".join(lines))
    model = tj.load(run, {"precision": "float32", "data.test": folder / "batch.jsonl"})
    model.export(folder / "adapter", adapter=True)
    rows = [
        row | {key: [{"role": "assistant", "content": row[key]}] for key in ("chosen", "rejected")}
        for row in map(json.loads, lines)
    ]
    ids = model.task.tokenizer.encode(rows[0]["chosen"][0]["content"])
    job = {"adapter": str(folder / "adapter"), "rows": rows, "beta": model.config.tuning.beta}
    output = measure(python, PEERS / "preference.py", json.dumps(job | {"ids": ids})).output
    peer = json.loads(output.splitlines()[-1])
    logits = jax.jit(lambda module, ids: module(ids)[0, -1])(model.model, np.array([ids]))
    return {
        "loss": model.evaluate()["loss"],
        "trl_loss": peer["loss"],
        "largest_logit_gap": float(np.abs(logits - np.array(peer["logits"])).max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--peer-python", help="a Python with trl and peft")
    options = parser.parse_args()
    tj.tune_process()
    if not (options.out / "scores.json").exists():
        tj.train("preference", options.out, SETTINGS | {"data.train": options.data})
        print(json.dumps({"cpu_seconds": time.process_time()}))
    size = sum(path.stat().st_size for path in options.out.rglob("*") if path.is_file())
    print(
        (options.out / "scores.json").read_text(), json.dumps({"megabytes": size / 1e6}), flush=True
    )
    if options.peer_python:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(beside_peers(options.out, options.peer_python, Path(folder))))


if __name__ == "__main__":
    main()
