"""What do the cheaper kinds of attention lose? The loss after equal steps on rows of 1,024."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.lab.common import Results, experiment, panels, shakespeare
from benchmarks.lab.length import KINDS

SETTINGS = {"model.context": 1024, "train.batch_size": 2}
OPTIONS = {"longformer": {"model.global_tokens": 4}}


def measure(data: Path, out: Path) -> Results:
    runs = {
        kind: shakespeare(
            data,
            out / "mechanisms" / kind,
            SETTINGS | {"model.attention": kind} | OPTIONS.get(kind, {}),
        )
        for kind in KINDS
    }
    return {
        kind: {"loss": run.scores["loss"], "curve": [[r["step"], r["loss"]] for r in run.metrics]}
        for kind, run in runs.items()
    }


def draw(results: Results) -> Figure:
    figure, (axes,) = panels(("step", "training loss"))
    for kind, own in results.items():
        axes.plot(*zip(*own["curve"], strict=True), label=kind)
    axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    experiment(__file__, measure, draw)
