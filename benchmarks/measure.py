"""Runs a command by itself, and measures it from outside."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

PEERS = Path(__file__).parent / "peers"
LAUNCHER = Path(__file__).parent / "launcher.py"
OURS = (sys.executable, "-m", "transformer_jax")


class Measured(NamedTuple):
    seconds: float
    peak_gb: float
    """The most resident memory."""
    output: str


def measure(*command: object, cache: Path | None = None) -> Measured:
    """`cache` stands in for the user's cache folder, so a new one makes a cold start."""
    env = os.environ | ({"TRANSFORMER_JAX_CACHE": str(cache)} if cache else {})
    words = list(map(str, command))
    with tempfile.NamedTemporaryFile("r") as figures:
        launch = [sys.executable, str(LAUNCHER), figures.name, *words]
        process = subprocess.run(launch, stdout=subprocess.PIPE, text=True, env=env, check=False)
        if process.returncode:
            sys.exit(f"Failed: {' '.join(words)}")
        seconds, peak = map(float, figures.read().split())
    return Measured(seconds, peak / 1e9, process.stdout)


def pairs(settings: Mapping[str, object]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def machine() -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.processor()),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "jax": importlib.metadata.version("jax"),
    }
