"""The time and peak memory of `predict` on a file, and on the same ten times over."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measure import OURS, machine, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("lines", type=Path)
    args, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        for times in (1, 1, 10):  # The first run compiles.
            (path := Path(folder, "lines.txt")).write_bytes(args.lines.read_bytes() * times)
            run = measure(*OURS, "predict", args.model, "--input", path)
            results[run.output.count("\n")] = {"seconds": run.seconds, "peak_gb": run.peak_gb}
    print(json.dumps({"by_lines": results, "machine": machine()}, indent=2))


if __name__ == "__main__":
    main()
