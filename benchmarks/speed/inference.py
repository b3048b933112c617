"""Our side of `peers/inference.py`, from the same job."""

import json
import sys
from pathlib import Path
from typing import Any

import transformer_jax as tj
from benchmarks.peers.stopwatch import time_calls


def main(job: dict[str, Any]) -> None:
    loaded = tj.load(job["model"], {"precision": job["precision"], "decode": job.get("decode", {})})

    def call() -> list[str]:
        return [result.get("label") or result["text"] for result in loaded.predict(job["texts"])]

    print(json.dumps(time_calls(call, job["repeats"])))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
