"""Keeps two trainers from using the same run folder.

File locks do not work on Google Drive or a bucket, so the holder keeps rewriting a small file. A
second trainer on the same machine checks whether the holder's process is alive. One on another
machine watches the file, and takes over if it stops changing. Clocks are never compared.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from typing import Any

import psutil

from transformer_jax.errors import UserError
from transformer_jax.utils.storage import Folder, StorageError

NAME = "lease.json"
BEAT_SECONDS = 2.0
SILENT_BEATS = 10


def _machine() -> str:
    """Identifies the set of processes that this one can see: its host and its container."""
    namespace = "/proc/self/ns/pid"
    inside = os.readlink(namespace) if os.path.exists(namespace) else ""
    return f"{socket.gethostname()} {inside}"


class Lease:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._holder = {
            "token": uuid.uuid4().hex,
            "machine": _machine(),
            "pid": os.getpid(),
            "born": psutil.Process().create_time(),
        }
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, daemon=True)

    def acquire(self) -> None:
        self._folder.make()
        if (other := self._read()) is not None:
            if self._is_alive(other) or self._read() != other:
                raise self._taken()
            self._folder.remove(NAME)
        try:
            path = self._folder.fs_path(NAME)
            with self._folder.accessing(NAME), self._folder.fs.open(path, "xb") as file:
                file.write(json.dumps(self._holder).encode())
        except FileExistsError:
            raise self._taken() from None
        except FileNotFoundError:
            raise StorageError(f"Could not write in {self._folder}. Check the path.") from None
        except StorageError:
            self._folder.remove(NAME)
            raise
        self._heartbeat.start()

    def check(self) -> None:
        """Raises if another trainer has taken over, as one may after this machine has slept."""
        with contextlib.suppress(StorageError):  # One failed request does not end a run.
            self._confirm()

    def release(self) -> None:
        if self._heartbeat.ident is not None:
            self._released.set()
            self._heartbeat.join()
            with contextlib.suppress(UserError):
                self._confirm()
                self._folder.remove(NAME)

    def _confirm(self) -> None:
        if (holder := self._read()) and holder.get("token") != self._holder["token"]:
            raise self._taken()

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            # The next beat tries again, and the trainer's own writes report a lasting failure.
            with contextlib.suppress(UserError):
                self._confirm()
                self._folder.write_json(NAME, self._holder | {"beat": time.time()})

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(self._folder.read_json(NAME))
        except FileNotFoundError:
            return None
        except ValueError:  # Its writer is just starting, or died just then.
            return {}

    def _is_alive(self, other: dict[str, Any]) -> bool:
        if other.get("machine") == self._holder["machine"]:
            try:
                process = psutil.Process(other["pid"])
                same = abs(process.create_time() - other["born"]) < 2
                return same and process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False
        for _ in range(SILENT_BEATS):
            time.sleep(BEAT_SECONDS)
            if self._read() != other:
                return True
        return False

    def _taken(self) -> UserError:
        return UserError(
            f"Another trainer is using {self._folder}. Stop it first, or choose another --out."
        )
