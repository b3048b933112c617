"""What the experiments share: their command line, their files, and the timing of a step."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

import transformer_jax as tj
from benchmarks.measure import machine
from benchmarks.step import Step

Results = dict[str, Any]


def experiment(
    script: str, measure: Callable[[Path, Path], Results], draw: Callable[[Results], Figure]
) -> None:
    """`measure` gets the folder of data sets, and one for its runs. Its results are kept there."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default="data", help="has multi30k/, tinyshakespeare/")
    parser.add_argument(
        "--out", type=Path, default="runs/lab", help="for runs, results and figures"
    )
    args, name = parser.parse_args(), Path(script).stem
    tj.tune_process()
    args.out.mkdir(parents=True, exist_ok=True)
    if not (kept := args.out / f"{name}.json").exists():
        kept.write_text(json.dumps({"results": measure(args.data, args.out), "machine": machine()}))
    draw(json.loads(kept.read_text())["results"]).savefig(args.out / f"{name}.png", dpi=100)
    print(kept.read_text())


def panels(*labels: tuple[str, str]) -> tuple[Figure, list[Axes]]:
    """A panel for each pair of axis labels."""
    figure = Figure(figsize=(max(4.8 * len(labels), 6.5), 3.6), layout="constrained")
    for axes, (x, y) in zip(figure.subplots(1, len(labels), squeeze=False)[0], labels, strict=True):
        axes.set(xlabel=x, ylabel=y)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def lines(axes: Axes, curves: Mapping[str, Mapping[str, Any]], key: str | None = None) -> None:
    """Each curve maps a number, which lies on a scale of doublings, to a value or to several."""
    for name, points in curves.items():
        values = [point[key] if key else point for point in points.values()]
        axes.plot(list(map(int, points)), values, marker="o", markersize=4, label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.legend(frameon=False)


def shakespeare(data: Path, out: Path, settings: Mapping[str, Any]) -> tj.Run:
    shared = {"data.train": data / "tinyshakespeare/input.txt", "precision": "float32"}
    return tj.train("shakespeare", out, {**shared, **settings})


def step_cost(preset: str, settings: Mapping[str, Any]) -> dict[str, float]:
    """A training step on full rows: the median time, and the memory that XLA gives it."""
    step = Step(preset, {"precision": "float32", **settings})
    size = step.bytes()  # This compiles it.
    times: list[float] = []
    while sum(times) < 1.5 or (len(times) < 4 and sum(times) < 10):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    seconds = statistics.median(times[1:] or times)
    return {
        "seconds": seconds,
        "tokens_per_second": step.batch["inputs"].size / seconds,
        "megabytes": size / 1e6,
    }
