"""Runs Python commands in real processes that need not import JAX again.

Each process is forked from a server that has imported the libraries and has never used them.
A test of what happens during imports, or of the environment, needs `tiny.start` instead.
"""

import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

import jax

ROOT = Path(__file__).parent.parent
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "transformer_jax.cli",
        "transformer_jax.public",
        "transformer_jax.runs.train",
        "orbax.checkpoint",
        "tensorboardX.record_writer",
        "matplotlib.figure",
        "matplotlib.backends.backend_agg",
        "grain",
        "sacrebleu",
    ]
)


def _run(args, devices, environment, outputs):
    os.chdir(ROOT)
    os.environ.update(environment)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(outputs / name, os.O_WRONLY), descriptor)
    jax.config.update("jax_num_cpu_devices", devices)
    if args[0] == "-c":
        sys.argv = ["-c", *args[2:]]
        exec(args[1], {"__name__": "__main__"})
    elif args[0] == "-m":
        sys.argv = args[1:]
        runpy.run_module(args[1], run_name="__main__")
    else:
        sys.argv = args
        runpy.run_path(args[0], run_name="__main__")


class Fork:
    """Python with the given arguments. It has the parts of `subprocess.Popen` that tests use."""

    def __init__(self, *args, devices=1, env=None):
        self._outputs = Path(tempfile.mkdtemp(dir=os.environ["TRANSFORMER_JAX_CACHE"]))
        for name in ("stdout", "stderr"):
            (self._outputs / name).touch()
        job = list(map(str, args)), devices, {**os.environ, **(env or {})}, self._outputs
        self._process = _context.Process(target=_run, args=job, daemon=True)
        self._process.start()

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def kill(self):
        self._process.kill()

    def communicate(self, timeout=None):
        self._process.join(timeout)
        out, err = ((self._outputs / name).read_text("utf-8") for name in ("stdout", "stderr"))
        shutil.rmtree(self._outputs)
        return out, err
