"""Runs a command, and writes its seconds and its peak memory in bytes to a file.

Usage: python launcher.py FILE COMMAND... A process inherits the peak of the one that starts it,
so this one stays small.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path


def main() -> None:
    began = time.perf_counter()
    status = subprocess.call(sys.argv[2:])
    seconds, unit = time.perf_counter() - began, 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * unit
    Path(sys.argv[1]).write_text(f"{seconds} {peak}")
    sys.exit(status)


if __name__ == "__main__":
    main()
