"""How a row is timed. It gives each side's figures, given that side's Python."""

import dataclasses
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformer_jax as tj
from benchmarks.measure import PEERS, measure, metrics, pairs

Figures = dict[str, Any]
"""`seconds` for each repeat, `peak_gb`, and perhaps `first`, `outputs`, and the work done."""


@dataclasses.dataclass(frozen=True)
class Bench:
    data: Path
    scratch: Path
    repeats: int

    def lines(self, name: str) -> list[str]:
        return (self.data / name).read_text("utf-8").splitlines()

    def command(self, *words: object, cold: bool = False) -> Figures:
        """From the second call on. With `cold`, each call finds this package's caches empty."""
        caches = [Path(tempfile.mkdtemp(dir=self.scratch)) for _ in range(1 + self.repeats)]
        runs = [measure(*words, cache=cache if cold else caches[0]) for cache in caches]
        seconds = [run.seconds for run in runs]
        return {"first": seconds[0], "seconds": seconds[1:], "peak_gb": runs[-1].peak_gb}

    def training(self, python: str, preset: str, settings: dict[str, Any]) -> Figures:
        """The scores are of the whole validation set, by a second command that is not timed."""
        ours, given = (python, "-m", "transformer_jax"), pairs(settings)
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "run")
            run = measure(*ours, "train", preset, "--out", out, *given, cache=Path(folder))
            scores = json.loads(measure(*ours, "evaluate", out, "--json").output)
            rows = metrics(out)
        rate = statistics.median(row["flops_per_second"] for row in rows if "loss" in row)
        precision = tj.load_config(preset, settings).how_to_compute(training=True).dtype.__name__
        work = {"rate": rate, "precision": precision, "steps": rows[-1]["step"]}
        return {"seconds": [run.seconds], "peak_gb": run.peak_gb, **work, **scores}

    def peer_training(self, python: str, script: str, argument: Path) -> Figures:
        run = measure(python, PEERS / script, argument)
        told = json.loads(run.output)
        return {"seconds": [run.seconds - told["scoring_seconds"]], "peak_gb": run.peak_gb, **told}

    def job(self, job: dict[str, Any]) -> Path:
        whole = {"precision": "float32", "repeats": self.repeats, "scratch": str(self.scratch)}
        (path := self.scratch / "job.json").write_text(json.dumps(whole | job))
        return path

    def inference(self, python: str, ours: bool, job: dict[str, Any]) -> Figures:
        if not ours and job.get("peer") == "ctranslate2":  # Converting must not count as memory.
            self.side("inference", python, ours, job | {"repeats": 0, "texts": job["texts"][:1]})
        return self.side("inference", python, ours, job)

    def side(self, name: str, python: str, ours: bool, job: dict[str, Any]) -> Figures:
        script = ("-m", f"benchmarks.speed.{name}") if ours else (PEERS / f"{name}.py",)
        with tempfile.TemporaryDirectory() as empty:
            run = measure(python, *script, self.job(job), cache=Path(empty))
        return json.loads(run.output) | {"peak_gb": run.peak_gb}


@dataclasses.dataclass(frozen=True)
class Row:
    title: str
    peer: str
    run: Callable[[Bench, str, bool], Figures]
    peer_needs_jax: bool = False
