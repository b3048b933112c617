"""Our side of `peers/inference.py`, from the same job."""

import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

import transformer_jax as tj
from benchmarks.peers.stopwatch import time_calls


def comparable(output: Any) -> Any:
    """A text, a label, or the place of an embedding's largest value."""
    if isinstance(output, str):
        return output.strip()
    return output["label"] if isinstance(output, dict) else int(np.argmax(output))


def main(job: dict[str, Any]) -> None:
    tj.tune_process()
    loaded = tj.load(job["model"], {"precision": job["precision"], "decode": job.get("decode", {})})
    texts = job["texts"]

    def call() -> list[Any]:
        found = list(map(loaded, texts)) if job.get("one_at_a_time") else loaded(texts)
        return list(map(comparable, found))

    found = time_calls(call, job["repeats"])
    if job.get("reads_weights"):  # Each token of a lone sequence reads all the weights.
        size = sum(weight.nbytes for weight in jax.tree.leaves(loaded.model))
        found["bytes"] = size * job["decode"]["max_new_tokens"]
    print(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
