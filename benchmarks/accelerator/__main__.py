"""Runs each check, and then its peer, in a process that has the device to itself."""

import argparse
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import PEERS, machine

CHECKS = ("kernels", "steps", "decoding", "real_text", "presets", "resume")
PEER_SCRIPTS = {"steps": "compiled_gpt.py", "decoding": "generating.py"}


def output_of(*command: object) -> dict[str, Any]:
    """The last line that a command prints. A failure does not stop the other checks."""
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=False)
    return {"passed": False} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def with_peer(check: str, results: dict[str, Any], python: str | None) -> None:
    """PyTorch gets rows of one document, which is what its fused attention takes."""
    for name, row in results.items():
        shape = row.pop("shape", None) if isinstance(row, dict) else None
        if shape and python and "packed" not in name:
            row["peer"] = output_of(python, PEERS / PEER_SCRIPTS[check], json.dumps(shape))
            if speed := row["peer"].get("tokens_per_second"):
                row["times_as_fast"] = row["tokens_per_second"] / speed


def shown(value: Any) -> str:
    if isinstance(value, dict):
        return "(" + ", ".join(f"{key} {shown(own)}" for key, own in value.items()) + ")"
    return f"{value:,.{0 if value > 999 else 3}f}" if isinstance(value, float) else repr(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    has_torch = importlib.util.find_spec("torch") is not None
    parser.add_argument(
        "--peer-python",
        default=sys.executable if has_torch else None,
        help="a Python that has PyTorch and transformers, if this one has not",
    )
    args = parser.parse_args()
    results: dict[str, Any] = {"machine": machine()}
    for check in args.only:
        found = results[check] = output_of(sys.executable, "-m", f"{__package__}.checks", check)
        on_tpu = found.get("device", "").startswith("TPU")
        with_peer(check, found, None if on_tpu else args.peer_python)
        args.out.write_text(json.dumps(results, indent=2))
        print(check, *(f"  {name}: {shown(value)}" for name, value in found.items()), sep="\n")
    if failed := [check for check in args.only if not results[check]["passed"]]:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
