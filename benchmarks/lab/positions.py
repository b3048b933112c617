"""Which positions carry over to longer text? Loss at 1, 2 and 4 times the trained length."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import transformer_jax as tj
from benchmarks.lab.common import Results, experiment, panels, shakespeare

KINDS = ("none", "sinusoidal", "learned", "rotary", "alibi", "relative")
LENGTHS = (64, 128, 256)


def measure(data: Path, out: Path) -> Results:
    results: Results = {}
    for kind in KINDS:
        settings = {"model.positions": kind}
        settings |= {"model.relative_reach": 64} if kind == "relative" else {}
        runs = [
            shakespeare(data, out / "positions" / f"{kind}-{seed}", settings | {"train.seed": seed})
            for seed in range(3)
        ]
        results[kind] = {}
        for length in LENGTHS:
            try:
                losses = [tj.evaluate(run, {"model.context": length})["loss"] for run in runs]
                results[kind][length] = losses
            except tj.UserError as refusal:
                print(f"{kind} at {length}: {refusal}")
    return results


def draw(results: Results) -> Figure:
    figure, (axes,) = panels(("characters in a window, after training on 64", "validation loss"))
    for kind, by_length in results.items():
        losses = np.array(list(by_length.values()))
        (line,) = axes.plot(list(by_length), losses.mean(axis=1), marker="o", label=kind)
        axes.fill_between(
            list(by_length), losses.min(1), losses.max(1), color=line.get_color(), alpha=0.2
        )
    figure.legend(frameon=False, loc="outside right center")
    return figure


if __name__ == "__main__":
    experiment(__file__, measure, draw)
