"""A training step with 2 of 16 experts, beside a dense model with the same active weights.

With `--device h100`, both are `plan`'s estimates, which need the extra `cuda`.
"""

import argparse
import json
import time
from typing import Any

import transformer_jax as tj
from benchmarks.step import Step

PRESET = "gpt2-124m"
SMALL = {"model.layers": 2, "model.width": 256, "model.heads": 4, "model.context": 256}
SMALL |= {"data.vocabulary": 4096, "train.batch_size": 32}


def cpu_seconds(settings: dict[str, Any]) -> float:
    """The process's time for one step, the least of several."""
    step, seconds = Step(PRESET, settings), []
    for _ in range(6):
        began = time.process_time()
        step()
        seconds.append(time.process_time() - began)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "h100"], default="cpu")
    parser.add_argument("settings", nargs="*", help="KEY=VALUE, for both models")
    args = parser.parse_args()
    shared = (SMALL if args.device == "cpu" else {}) | dict(x.split("=") for x in args.settings)
    hidden = tj.load_config(PRESET, shared).model.feed_forward_width
    models = {"dense": {}, "experts": {"model.experts": 16, "model.feed_forward": hidden // 2}}
    seconds = {
        name: cpu_seconds(shared | own)
        if args.device == "cpu"
        else tj.plan(PRESET, shared | own, device="h100")["step_seconds"]
        for name, own in models.items()
    }
    print(json.dumps(seconds | {"ratio": seconds["experts"] / seconds["dense"]}))


if __name__ == "__main__":
    main()
