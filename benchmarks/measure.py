"""Runs a command by itself, and measures it from outside."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

PEERS = Path(__file__).parent / "peers"
OURS = (sys.executable, "-m", "transformer_jax")


class Measured(NamedTuple):
    seconds: float
    peak_gb: float
    """The most resident memory."""
    output: str


def measure(*command: object, cache: Path | None = None) -> Measured:
    """`cache` stands in for the user's cache folder, so a new one makes a cold start."""
    env = os.environ | ({"TRANSFORMER_JAX_CACHE": str(cache)} if cache else {})
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"Failed: {' '.join(map(str, command))}")
        output.seek(0)
        unit = 1 if sys.platform == "darwin" else 1024
        return Measured(seconds, usage.ru_maxrss * unit / 1e9, output.read())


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
