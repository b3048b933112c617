"""Zero-shot benchmarks beside lm-eval with transformers: the same answers, and the time for them.

python -m benchmarks.harness lm_benchmarks/ --peer-python .venv-peers/bin/python

Each side scores all the benchmarks in one process, with an empty cache of compilations. Its time
leaves out the imports and the loading of the model, and for lm-eval, of its tasks.
"""

import argparse
import gzip
import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.measure import PEERS, machine, measure
from benchmarks.peers.harness import time_call

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
BENCHMARKS = {
    "arc_easy": "multiple-choice",
    "piqa": "multiple-choice",
    "lambada_openai": "last-word",
}


def ours(job: dict[str, Any]) -> dict[str, Any]:
    """Gives what `peers/harness.py` gives."""
    import numpy as np

    import transformer_jax as tj
    from transformer_jax.tasks.text.benchmarks import read_benchmarks

    tj.tune_process()
    loaded, found = tj.load(job["model"], {"precision": job["precision"]}), {}
    for name, path in job["files"].items():
        ((_, task, questions, _),) = read_benchmarks(loaded.task, path)
        scored, times = time_call(task.likelihoods, loaded.model, loaded.mesh, questions)
        logprobs = [[choice.logprob for choice in row] for row in scored]
        right = [
            row[0].is_greedy if len(row) == 1 else int(np.argmax(own)) == question.gold
            for question, row, own in zip(questions, scored, logprobs, strict=True)
        ]
        found[name] = {"logprobs": logprobs, "right": right, **times}
    return found


def compared(own: dict[str, Any], peer: dict[str, Any]) -> dict[str, Any]:
    gaps = zip(*(itertools.chain(*side["logprobs"]) for side in (own, peer)), strict=True)
    return {
        "accuracy": [sum(side["right"]) / len(side["right"]) for side in (own, peer)],
        "rows_that_differ": sum(a != b for a, b in zip(own["right"], peer["right"], strict=True)),
        "largest_logprob_gap": max(abs(a - b) for a, b in gaps),
        **{
            key: [round(side[key], 1) for side in (own, peer)] for key in ("seconds", "cpu_seconds")
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with NAME.jsonl.gz for each benchmark")
    parser.add_argument("--peer-python", required=True, help="a Python with lm-eval and PyTorch")
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--batch", type=int, default=16, help="lm-eval's batch size")
    options = parser.parse_args()
    print(json.dumps(machine()), "\nEach pair is ours, and then lm-eval's.")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder:
            files = {name: f"{folder}/{name}.jsonl" for name in BENCHMARKS}
            for name, path in files.items():
                with gzip.open(options.data / f"{name}.jsonl.gz") as lines:
                    Path(path).write_bytes(b"".join(itertools.islice(lines, options.rows)))
            job = {"model": model, "files": files, "kinds": BENCHMARKS}
            job |= {"precision": options.precision, "batch": options.batch}
            own = measure(sys.executable, "-m", __spec__.name, json.dumps(job), cache=Path(folder))
            peer = measure(options.peer_python, PEERS / "harness.py", json.dumps(job))
        sides = [json.loads(side.output.splitlines()[-1]) for side in (own, peer)]
        for name in BENCHMARKS:
            print(model, name, json.dumps(compared(sides[0][name], sides[1][name])))
        totals = [round(sum(x["seconds"] for x in side.values()), 1) for side in sides]
        whole = [round(side.seconds, 1) for side in (own, peer)]
        print(model, json.dumps({"seconds": totals, "whole_command_seconds": whole}), flush=True)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("{"):
        print(json.dumps(ours(json.loads(sys.argv[1]))))
    else:
        main()
