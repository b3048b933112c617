"""Memory and waiting on a generated corpus of 1 GB, against one of 100 MB.

Each is one whole `train` command from empty caches, so its peak covers tokenising too.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measure import OURS, machine, measure, metrics

SHARD_BYTES = 20_000_000


def generate(folder: Path, megabytes: int, task: str) -> None:
    """Lines of 24 made-up words with Zipf's frequencies. For translation, a tab splits each."""
    chance = np.random.default_rng(0)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = np.array(
        ["".join(chance.choice(letters, n)) for n in chance.integers(2, 9, 20_000)], "O"
    )
    odds = 1 / np.arange(1, len(words) + 1)
    odds /= odds.sum()
    lines = int(SHARD_BYTES / 24 / (odds @ [len(word) + 1 for word in words]))
    middle = "\t" if task == "translation" else " "
    folder.mkdir()
    for shard in range(megabytes * 10**6 // SHARD_BYTES):
        rows = words[chance.choice(len(words), (lines, 24), p=odds)].tolist()
        text = "".join(f"{' '.join(row[:12])}{middle}{' '.join(row[12:])}\n" for row in rows)
        (folder / f"{shard:04}.txt").write_text(text)


def train(megabytes: int, task: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In a process of its own: a child's peak memory starts from its parent's.
        measure(OURS[0], "-m", __spec__.name, "--task", task, "--write", folder / "text", megabytes)
        settings = f"data.train={folder / 'text'}", "data.vocabulary=8000", "train.steps=50"
        run = measure(*OURS, "train", task, "--out", folder / "run", *settings, cache=folder)
        waits = [row["data_wait"] for row in metrics(folder / "run")]
    return {"seconds": run.seconds, "peak_gb": run.peak_gb, "data_wait": statistics.mean(waits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--task", default="language-model", choices=["language-model", "translation"]
    )
    parser.add_argument("--write", nargs=2, metavar=("FOLDER", "MB"), help="only write a corpus")
    args = parser.parse_args()
    if args.write:
        generate(Path(args.write[0]), int(args.write[1]), args.task)
        return
    small, large = train(100, args.task), train(1000, args.task)
    result = {"100 MB": small, "1 GB": large, "memory_ratio": large["peak_gb"] / small["peak_gb"]}
    print(json.dumps(result | {"machine": machine()}, indent=2))


if __name__ == "__main__":
    main()
