"""Files that may be local or in a bucket."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from transformer_jax.errors import UserError

TEMPORARY = ".partial"


def cache_home() -> Path:
    """Where tokenised data and compiled programs are kept between runs."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TRANSFORMER_JAX_CACHE") or Path(base, "transformer-jax"))


def absolute(place: str | os.PathLike[str]) -> str:
    """A URL as it is, and a path in a form that works from any directory."""
    place = os.fspath(place)
    return place if "://" in place else os.path.abspath(os.path.expanduser(place))


@contextlib.contextmanager
def writing(place: str) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Could not write {place}: {error.strerror or error}. "
            "Free some space there or choose another place, then run the command again."
        ) from error


class Folder:
    """A folder in which every file appears whole or not at all."""

    def __init__(self, place: str | os.PathLike[str]) -> None:
        try:
            self.fs, self._root = fsspec.core.url_to_fs(absolute(place).rstrip("/"))
        except (ValueError, ImportError) as error:
            raise UserError(f"Could not open {os.fspath(place)}: {error}") from error
        self.local = isinstance(self.fs, LocalFileSystem)
        self.place: str = self._root if self.local else absolute(place).rstrip("/")

    def __str__(self) -> str:
        return self.place

    def __truediv__(self, name: str) -> str:
        return f"{self.place}/{name}"

    def path(self, name: str) -> str:
        """A file's name as `self.fs` spells it."""
        return f"{self._root}/{name}"

    def has(self, name: str) -> bool:
        self.fs.invalidate_cache()  # Another machine may have written since the last listing.
        return bool(self.fs.exists(self.path(name)))

    def read(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(self.path(name)))

    def read_json(self, name: str, default: Any = None) -> Any:
        """With a default, the file may be missing."""
        return (
            default if default is not None and not self.has(name) else json.loads(self.read(name))
        )

    def make(self) -> None:
        if self.local:
            with writing(self.place):
                self.fs.makedirs(self._root, exist_ok=True)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """Opens a temporary file, which takes the name once the block ends without error."""
        self.make()
        temporary = f"{name}.{uuid.uuid4().hex[:8]}{TEMPORARY}"
        with writing(self / name):
            try:
                with self.fs.open(self.path(temporary), "wb") as file:
                    yield file
                move = os.replace if self.local else self.fs.mv
                move(self.path(temporary), self.path(name))
            except BaseException:
                self.remove(temporary)
                raise

    def write(self, name: str, content: str | bytes) -> None:
        data = content.encode() if isinstance(content, str) else content
        if self.local:
            with self.create(name) as file:
                file.write(data)
        else:
            with writing(self / name):
                self.fs.pipe_file(self.path(name), data)  # An upload appears whole.

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, ensure_ascii=False))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))
