"""Writes checkpoints in the background, and deletes old ones only once a newer one reads back."""

import contextlib
import dataclasses
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from etils import epy

from transformer_jax.errors import UserError
from transformer_jax.models.blueprint import Weights
from transformer_jax.training import checkpoints, cluster
from transformer_jax.training.checkpoints import Checkpoint, Progress
from transformer_jax.training.run_folder import CHECKPOINTS, RunFolder
from transformer_jax.utils.storage import DamagedFileError, StorageError

with epy.lazy_imports():
    import orbax.checkpoint as ocp

MIN_INTERVAL, MAX_INTERVAL = 180.0, 3600.0
PAUSED_SHARE = 0.02
"""The share of a run's time that the devices may spend waiting for saves."""
BUSY_SHARE = 0.25
"""The share of a run's time in which a save may be running in the background."""
BUCKET_BYTES_PER_HOUR = 100e9
"""Cloud Storage bills a deleted object for seven more days, so each byte written has a cost."""


def checkpoint_interval(paused: float, busy: float, bucket_bytes: int) -> float:
    """The seconds between checkpoints, given how long a save pauses and runs, and its size."""
    by_bytes = 3600 * bucket_bytes / BUCKET_BYTES_PER_HOUR
    return min(max(MIN_INTERVAL, paused / PAUSED_SHARE, busy / BUSY_SHARE, by_bytes), MAX_INTERVAL)


class Saver:
    """Keeps the two latest checkpoints, and the steps that each of them records as worth keeping.

    The second latest stays because Google Drive can lose a file after it has been read back.
    """

    def __init__(self, folder: RunFolder, start: Progress) -> None:
        """`start` is the progress from which training continues."""
        self._folder, self._last_verified = folder, dataclasses.replace(start)
        self._fingerprints = folder.facts.get("fingerprints")
        self.interval = MIN_INTERVAL
        """The seconds between checkpoints that the cost of the last one calls for."""
        cluster.on_first_host(self._remove_leftovers)
        self._checkpointer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._background = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._hurried = threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type:
            self.hurry()
        with self._background:
            self._wait()
        with _reporting(self._folder):
            self._checkpointer.close()

    def save(self, state: Any, progress: Progress) -> None:
        """Starts a save, and returns as soon as the arrays have been copied to the host."""
        self._wait()
        began, arrays = time.monotonic(), checkpoints.by_name(state)
        checkpoint = Checkpoint(self._folder, progress.step)
        items = _items(progress, arrays, self._fingerprints)
        with _reporting(self._folder):
            checkpoint.forget_listings()
            self._checkpointer.save(checkpoint.path, args=items)
        paused = time.monotonic() - began
        billed = 0 if self._folder.local else sum(array.nbytes for array in arrays.values())

        def finish() -> None:
            with _reporting(self._folder):
                self._checkpointer.wait_until_finished()
            if cluster.is_first_host():
                self._folder.note_checkpoint()
                self._replace_older(checkpoint)
            self.interval = checkpoint_interval(paused, time.monotonic() - began, billed)

        self._pending = self._background.submit(finish)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        if self._pending and self._pending.done():
            self._wait()

    def hurry(self) -> None:
        """Skips reading checkpoints back, and so deleting old ones, since the process must stop."""
        self._hurried.set()

    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _remove_leftovers(self) -> None:
        """Removes what a crash left half written, and sets aside the steps that did not load."""
        folder = self._folder
        finished = checkpoints.finished_steps(folder)
        for name in folder.names(CHECKPOINTS):
            step, _, suffix = name.partition(".")
            if not step.isdecimal():
                continue
            unmarked = not (folder.local or suffix or int(step) in finished)
            if unmarked or suffix.startswith("orbax-checkpoint-tmp"):
                folder.remove_tree(f"{CHECKPOINTS}/{name}")
            elif not suffix and int(step) > self._last_verified.step:
                aside = f"damaged-{name}-{uuid.uuid4().hex[:4]}"
                folder.rename_tree(f"{CHECKPOINTS}/{name}", f"{CHECKPOINTS}/{aside}")

    def _replace_older(self, checkpoint: Checkpoint) -> None:
        # If a request fails here, the next save deletes what this one has left.
        with contextlib.suppress(StorageError):
            try:
                if not checkpoint.read_back(self._hurried.is_set):
                    return
            except DamagedFileError as error:
                raise UserError(
                    f"{error} It has just been written, so check that storage. Earlier "
                    "checkpoints are unharmed, and the same command resumes from them."
                ) from error
            before, self._last_verified = self._last_verified, checkpoint.progress
            kept = {
                checkpoint.step,
                before.step,
                *checkpoint.progress.kept_steps,
                *before.kept_steps,
            }
            for step in set(checkpoints.finished_steps(self._folder)) - kept:
                self._folder.remove_tree(f"{CHECKPOINTS}/{step}")


def save_once(checkpoint: Checkpoint, arrays: Weights) -> None:
    """Writes arrays that belong to no step, waits, and reads them back."""
    with _reporting(checkpoint.folder):
        checkpoint.forget_listings()
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            checkpointer.save(checkpoint.path, args=_items(Progress(), arrays, None))
    cluster.on_first_host(lambda: checkpoint.read_back(lambda: False))


def _items(progress: Progress, arrays: Weights, fingerprints: Any) -> Any:
    record = checkpoints.make_record(progress, arrays, fingerprints)
    return ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), progress=ocp.args.JsonSave(record))


@contextlib.contextmanager
def _reporting(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # TensorStore reports a full disk as a ValueError, and a bucket has classes of its own.
        if folder.local and not isinstance(error, OSError | ValueError):
            raise
        cause = str(error).split(" [")[0].rpartition('": ')[2]
        advice = "Free some space there" if folder.local else "Check the bucket"
        raise UserError(
            f"Could not save a checkpoint in {folder}: {cause}. Earlier checkpoints are "
            f"unharmed. {advice}, then run the same command to resume."
        ) from error
