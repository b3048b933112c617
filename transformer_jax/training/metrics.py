"""`metrics.jsonl`, and the same rows as TensorBoard events."""

import contextlib
import json
import logging
import math
import struct
import time
from collections.abc import Mapping
from typing import Any

from transformer_jax.errors import UserError
from transformer_jax.training.run_folder import EVENTS, METRICS, RunFolder
from transformer_jax.utils.storage import Folder, StorageError, writing

log = logging.getLogger(__name__)

Row = dict[str, Any]
VALID = "valid_"
"""Goes before the name of each column that a validation gives."""
TRAINER_COLUMNS = {
    *("step", "loss", "learning_rate", "gradient_norm"),
    *("tokens_per_second", "flops_per_second", "data_wait", "utilisation"),
}
UPLOAD_SECONDS = 60
"""A bucket cannot append to a file, so the log is uploaded this often, and at each checkpoint."""


def read_rows(folder: Folder) -> list[Row]:
    """Reads `metrics.jsonl`, without any line that a crash has cut short or zeroed."""
    return [row for row in read_objects(folder, METRICS) if "step" in row]


def read_objects(folder: Folder, name: str) -> list[Row]:
    """The whole lines of a file of JSON objects, or none if it is missing."""
    rows = []
    for line in folder.read(name).split(b"\n") if folder.has(name) else []:
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return [row for row in rows if isinstance(row, dict)]


def add_sums(sums: Mapping[str, float], more: Mapping[str, Any]) -> dict[str, float]:
    """Adds a batch's `Loss.metrics` to the running sums."""
    return {**sums, **{name: sums.get(name, 0.0) + float(x) for name, x in more.items()}}


def check_column(name: str, source: str) -> None:
    if name in TRAINER_COLUMNS or name.startswith(VALID):
        raise UserError(f"The trainer logs {name} itself. Rename that entry of {source}.")


def task_columns(sums: Mapping[str, float], weight: float) -> Row:
    """A task's summed metrics per unit of weight. JSON has no NaN, so one is left out."""
    for name in sums:
        check_column(name, "Loss.metrics")
    return {name: x / (weight or 1) for name, x in sums.items() if math.isfinite(x)}


def _event(row: Row | None) -> bytes:
    """A row as one TFRecord of an event file, or without a row, the record that opens the file."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(wall_time=time.time())
    if row is None:
        event.file_version = "brain.Event:2"
    else:
        event.step = row["step"]
        for name in row.keys() - {"step"}:
            event.summary.value.add(tag=name, simple_value=row[name])
    data = event.SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


class MetricsLog:
    """Appends rows to both logs. Rows after `step` are dropped, as those steps run again."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._folder, self._events = folder, f"{EVENTS}/events.out.tfevents.{int(time.time())}.run"
        self._contents = {METRICS: bytearray(), self._events: bytearray(_event(None))}
        for row in read_rows(folder):
            if row["step"] <= step:
                self._record(row)
        for name in folder.names(EVENTS):
            if name.startswith("events.out.tfevents."):
                folder.remove(f"{EVENTS}/{name}")
        Folder(folder / EVENTS).make()
        self._write_all()

    def add(self, row: Row) -> None:
        added = self._record(row)
        if self._folder.local:
            for name, data in added.items():
                with writing(self._folder / name), open(self._folder / name, "ab") as file:
                    file.write(data)
        elif time.monotonic() - self._uploaded > UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        """A failed upload does not end the run, since the next one has all the rows."""
        if not self._folder.local:
            try:
                self._write_all()
            except StorageError as error:
                log.warning("The metrics will be uploaded later. %s", error)

    def close(self) -> None:
        if self._unsent and not self._folder.local:
            self._write_all()

    def _record(self, row: Row) -> dict[str, bytes]:
        added = {METRICS: f"{json.dumps(row)}\n".encode(), self._events: _event(row)}
        for name, data in added.items():
            self._contents[name] += data
        self._unsent = True
        return added

    def _write_all(self) -> None:
        self._uploaded = time.monotonic()
        for name, content in self._contents.items():
            self._folder.write(name, bytes(content))
        self._unsent = False
