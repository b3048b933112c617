"""Our side of `peers/training.py`, from the same job."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.peers.stopwatch import time_calls
from benchmarks.step import Step


def main(job: dict[str, Any]) -> None:
    settings = {f"model.{name}": job[name] for name in ("layers", "width", "heads", "context")}
    settings |= {"model.dropout": job["dropout"], "data.vocabulary": job["vocabulary"]}
    settings |= {"train.batch_size": job["batch"], "train.accumulate": 1, "train.average": 0}
    step = Step(job["preset"], settings)
    found = time_calls(step, job["repeats"])
    print(json.dumps(found | {"flops": step.flops, "precision": step.precision}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
