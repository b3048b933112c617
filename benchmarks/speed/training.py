"""Our side of `peers/training.py`, from the same job."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.peers.stopwatch import time_calls
from benchmarks.step import Step


def main(job: dict[str, Any]) -> None:
    if "rank" in job:
        settings = {"model.pretrained": job["model"], "model.lora_rank": job["rank"]}
        settings |= {"model.train_length": job["context"]}
    else:
        settings = {f"model.{name}": job[name] for name in ("layers", "width", "heads", "context")}
        settings |= {"model.dropout": job["dropout"], "data.vocabulary": job["vocabulary"]}
    settings |= {"train.batch_size": job["batch"], "train.average": 0}
    step = Step(job.get("preset", "language-model"), settings)
    found = time_calls(step, job["repeats"])
    print(
        json.dumps(
            found | {"precision": step.precision} | ({} if "rank" in job else {"flops": step.flops})
        )
    )


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_bytes()))
