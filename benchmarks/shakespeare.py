"""Time to a trained character model on tiny Shakespeare, beside PyTorch with nanoGPT's settings.

Each side is timed as a whole command. Ours starts with empty caches, and its time includes
tokenising, compiling, validating on the whole last tenth, the checkpoint and the report.
"""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.measure import OURS, PEERS, machine, measure, metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="tiny Shakespeare's input.txt")
    parser.add_argument("--peer-python", required=True, help="a Python that has PyTorch")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        run, data = Path(folder, "run"), f"data.train={args.text}"
        ours = measure(*OURS, "train", "shakespeare", "--out", run, data, cache=Path(folder))
        loss = metrics(run)[-1]["valid_loss"]
    peer = measure(args.peer_python, PEERS / "char_gpt.py", args.text)
    told = json.loads(peer.output)
    seconds = peer.seconds - told.pop("scoring_seconds")
    result = {
        "ours": {"seconds": ours.seconds, "peak_gb": ours.peak_gb, "valid_loss": loss},
        "pytorch": {"seconds": seconds, "peak_gb": peer.peak_gb, **told},
        "times_sooner": seconds / ours.seconds,
        "machine": machine(),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
