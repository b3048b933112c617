"""Checks `model.size=auto` against half and twice its size, and half and twice its rate.

python -m benchmarks.sizing --out runs/sizing --minutes 2 translation data.train=pairs.tsv

Every run trains for the same time, with the vocabulary of the first, so that their losses compare.
A run that has finished is not repeated.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import yaml

from benchmarks.measure import OURS, measure, pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", nargs="*", help="some of the runs beside auto, such as half-size")
    args = parser.parse_args()

    def train(name: str, changes: dict[str, Any]) -> tuple[dict[str, Any], int]:
        run = args.out / name
        if not (run / "scores.json").exists():
            only_loss = {"train.scored_examples": 0, "decode.beams": 1}
            settings = pairs(changes | only_loss | {"train.minutes": args.minutes})
            measure(*OURS, "train", args.preset, "--out", run, *args.settings, *settings)
        config = yaml.safe_load((run / "config.yaml").read_text())
        vocabulary = len(json.loads((run / "tokenizer.json").read_bytes())["model"]["vocab"])
        plan = measure(
            *OURS, "plan", run / "config.yaml", f"model.vocabulary={vocabulary}", "--json"
        )
        parameters = json.loads(plan.output)["parameters"]
        loss = json.loads((run / "scores.json").read_text())["loss"]
        rate = config["optimizer"]["learning_rate"]
        print(f"{name}: {parameters:,} parameters, rate {rate:g}, loss {loss:.3f}", flush=True)
        return config, parameters

    auto, parameters = train("auto", {})
    same_tokens = {"data.vocabulary": auto["data"]["vocabulary"] or "null"}
    rate = auto["optimizer"]["learning_rate"]
    same_shape = {"model.width": auto["model"]["width"]}
    others = {
        "half-size": {"model.size": parameters // 2},
        "twice-size": {"model.size": parameters * 2},
        "half-rate": {"optimizer.learning_rate": rate / 2} | same_shape,
        "twice-rate": {"optimizer.learning_rate": rate * 2} | same_shape,
    }
    for name in others if args.only is None else args.only:
        train(name, others[name] | same_tokens)


if __name__ == "__main__":
    main()
