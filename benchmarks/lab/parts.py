"""What does each part do? A small model of the 2017 kind, with one thing changed at a time."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.lab.common import Results, experiment, panels, shakespeare

WHOLE = {
    "model": {"layers": 4, "width": 64, "heads": 4, "norm": "layer", "norm_place": "post"}
    | {"activation": "relu", "qk_norm": False, "zero_outputs": False},
    "optimizer": {"name": "adamw", "learning_rate": 0.01, "warmup": 50},
    "train": {"steps": 500, "log_every": 20},
}
PARTS = {
    "whole": {},
    "no residuals": {"model.residual": False},
    "no norms": {"model.norm": "none"},
    "no warm-up": {"optimizer.warmup": 0},
    "one head": {"model.heads": 1},
    "larger": {"model.layers": 6, "model.width": 96},
}
SIZES = {  # at a rate that the largest can bear
    f"{n} layers, width {16 * n}": {"model.layers": n, "model.width": 16 * n}
    | {"optimizer.learning_rate": 0.003}
    for n in (2, 4, 6)
}


def measure(data: Path, out: Path) -> Results:
    results = {}
    for name, change in (PARTS | SIZES).items():
        run = shakespeare(data, out / "parts" / name, WHOLE | change)
        results[name] = {
            "loss": run.scores["loss"],
            "curve": [[r["step"], r["loss"]] for r in run.metrics],
        }
    return results


def draw(results: Results) -> Figure:
    figure, both = panels(*[("step", "training loss")] * 2)
    for axes, names in zip(both, (PARTS, SIZES), strict=True):
        for name in names:
            axes.plot(*zip(*results[name]["curve"], strict=True), label=name)
        axes.set_ylim(1.5, 3.8)
        axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    experiment(__file__, measure, draw)
