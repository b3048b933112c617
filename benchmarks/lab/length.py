"""What does length cost? The time and memory of a step on one row, from 1,024 to 65,536 tokens."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.lab.common import Results, experiment, lines, panels, step_cost

KINDS = ("full", "compressed", "window", "longformer", "linear")
MODEL = {"model.layers": 1, "model.width": 64, "model.heads": 2}


def measure(data: Path, out: Path) -> Results:
    def cost(kind: str, length: int) -> dict[str, float]:
        own = {"model.attention": kind, "model.context": length, "train.batch_size": 1}
        own |= {"model.global_tokens": 4} if kind == "longformer" else {}
        return step_cost("shakespeare", MODEL | own)

    return {kind: {2**n: cost(kind, 2**n) for n in range(10, 17)} for kind in KINDS}


def draw(results: Results) -> Figure:
    figure, both = panels(("tokens", "seconds a step"), ("tokens", "megabytes"))
    for axes, key in zip(both, ("seconds", "megabytes"), strict=True):
        lines(axes, results, key)
        axes.set_yscale("log")
    return figure


if __name__ == "__main__":
    experiment(__file__, measure, draw)
