"""`metrics.jsonl`, and the same rows as TensorBoard events."""

import json
import time
from typing import Any

from transformer_jax.storage import Folder, writing
from transformer_jax.training.run_folder import EVENTS, METRICS, RunFolder

Row = dict[str, Any]
UPLOAD_SECONDS = 60
"""A bucket's files cannot grow, so they are written anew: this often, and at each checkpoint."""


def read_rows(folder: Folder) -> list[Row]:
    """A last line without its line feed was cut short by a crash."""
    lines = folder.read(METRICS).split(b"\n")[:-1] if folder.has(METRICS) else []
    return [json.loads(line) for line in lines if line.strip()]


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


class MetricsLog:
    """Starts from the rows up to `step`: any later ones are about to be trained again."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._folder = folder
        self._rows = [row for row in read_rows(folder) if row["step"] <= step]
        folder.write(METRICS, _lines(self._rows))
        with writing(folder / EVENTS):
            for old in folder.fs.glob(folder.path(f"{EVENTS}/events.*")):
                folder.fs.rm_file(old)
            Folder(folder / EVENTS).make()
            self._events = EventsWriter(folder / f"{EVENTS}/events")
            for row in self._rows:
                self._write_event(row)
        self._flushed = time.monotonic()

    def add(self, row: Row) -> None:
        self._rows.append(row)
        with writing(self._folder / METRICS):
            self._write_event(row)
            if self._folder.local:
                with open(self._folder / METRICS, "a", encoding="utf-8") as file:
                    file.write(_lines([row]))
        if self._folder.local or time.monotonic() - self._flushed > UPLOAD_SECONDS:
            self.flush()

    def flush(self) -> None:
        if not self._folder.local:
            self._folder.write(METRICS, _lines(self._rows))
        with writing(self._folder / EVENTS):
            self._events.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        with writing(self._folder / EVENTS):
            self._events.close()

    def _write_event(self, row: Row) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(wall_time=time.time(), step=row["step"])
        for name in row.keys() - {"step"}:
            event.summary.value.add(tag=name, simple_value=row[name])
        self._events.write_event(event)
