"""Times this package and its peers in turn, and writes JSON, a table and a chart."""

import argparse
import json
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.measure import PEERS, machine, measure
from benchmarks.speed import inference_rows, training_rows
from benchmarks.speed.bench import Bench, Figures

ROWS = training_rows.ROWS | inference_rows.ROWS
VERSIONS = """
import importlib.metadata, sys
print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:]))
"""


def summary(figures: Figures, peer: Figures, limits: dict[str, Any]) -> Figures:
    kept = {key: value for key, value in figures.items() if key != "outputs"}
    kept["median"] = statistics.median(figures["seconds"])
    kept["spread"] = (max(figures["seconds"]) - min(figures["seconds"])) / kept["median"]
    kept["ratio"] = statistics.median(peer["seconds"]) / kept["median"]
    if "flops" in figures:
        kept["rate"] = figures["flops"] / kept["median"]
    if "rate" in kept:
        kept["share"] = kept["rate"] / limits["flops"][figures["precision"]]
    if "bytes" in figures:
        kept["share"] = figures["bytes"] / kept["median"] / limits["bytes"]
    if figures.get("outputs"):
        pairs = list(zip(figures["outputs"], peer["outputs"], strict=True))
        kept["same_outputs"] = sum(ours == theirs for ours, theirs in pairs) / len(pairs)
    return kept


def table(rows: dict[str, Any], sides: list[str]) -> str:
    def cell(own: Figures) -> str:
        share = f", {own['share']:.0%} of the limit" if "share" in own else ""
        return f"{own['median']:.3g} s, {own['peak_gb']:.1f} GB{share}"

    lines = [["work", "peer", "its time and memory", *sides], ["---"] * (3 + len(sides))]
    for name, own in rows.items():
        ours = [f"**{own[side]['ratio']:.2f}**: {cell(own[side])}" for side in sides]
        lines.append([ROWS[name].title, ROWS[name].peer, cell(own["peer"]), *ours])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows: dict[str, Any], sides: list[str]) -> Figure:
    figure = Figure(figsize=(8, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(sides)
    for n, side in enumerate(sides):
        places = [row + (n + 0.5) * height - 0.4 for row in range(len(rows))]
        axes.barh(places, [own[side]["ratio"] - 1 for own in rows.values()], height, 1, label=side)
    axes.set_yticks(range(len(rows)), [f"{ROWS[n].title} ({ROWS[n].peer})" for n in rows])
    axes.set_xscale("log", base=2)
    axes.set(xlabel="times as fast as the peer", ylim=(len(rows) - 0.5, -0.5))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    return figure


def machine_limits(peer_python: str, pythons: Iterable[str]) -> dict[str, Any]:
    """The best rates that any library at hand reaches."""
    commands = [(python, "-m", "benchmarks.speed.limits") for python in pythons]
    found = [
        json.loads(measure(*x).output) for x in (*commands, (peer_python, PEERS / "limits.py"))
    ]
    flops = {kind: max(x["flops"].get(kind, 0) for x in found) for kind in found[0]["flops"]}
    return {"flops": flops, "bytes": max(x["bytes"] for x in found)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--peer-python", required=True, help="has the peers")
    parser.add_argument(
        "--python", action="append", default=[], help="has this package, on another JAX"
    )
    parser.add_argument("--only", nargs="*", choices=ROWS, default=ROWS, help="the others are kept")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default="runs/bench")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    def versions(python: str, *names: str) -> str:
        return measure(python, "-c", VERSIONS, *names).output.strip()

    sides = {versions(python, "jax"): python for python in (sys.executable, *args.python)}
    peers = versions(args.peer_python, "torch", "transformers", "ctranslate2", "peft")
    limits = machine_limits(args.peer_python, sides.values())
    setting = {"machine": machine(), "peers": peers, "limits": limits}
    kept = args.out / "results.json"
    rows = json.loads(kept.read_text())["rows"] if kept.exists() else {}
    bench = Bench(args.data, args.out.absolute() / "scratch", args.repeats)
    bench.scratch.mkdir(exist_ok=True)
    for name in args.only:
        row = ROWS[name]
        found = {side: row.run(bench, python, True) for side, python in sides.items()}
        peer = None if row.peer_needs_jax else row.run(bench, args.peer_python, False)
        rows[name] = {}
        for side, python in sides.items():
            against = peer or row.run(bench, python, False)
            rows[name][side] = summary(found[side], against, limits)
            rows[name].setdefault("peer", summary(against, against, limits))
        kept.write_text(json.dumps(setting | {"rows": rows}, indent=1))
        print(table({name: rows[name]}, list(sides)).splitlines()[-1], file=sys.stderr)
    rows = {name: rows[name] for name in ROWS if sides.keys() <= rows.get(name, {}).keys()}
    chart(rows, list(sides)).savefig(args.out / "speed.png", dpi=100)
    print(table(rows, list(sides)))


if __name__ == "__main__":
    main()
