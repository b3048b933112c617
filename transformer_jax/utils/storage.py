"""Files that may be local or in a bucket."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from transformer_jax.errors import UserError

TEMPORARY = ".partial"


class StorageError(UserError):
    """A disk or a bucket refused a request, which says nothing about the file's content."""


class DamagedFileError(UserError, ValueError):
    """A file that this package wrote no longer holds what was written."""


def cache_home() -> Path:
    """Where tokenised data and compiled programs are kept between runs."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TRANSFORMER_JAX_CACHE") or Path(base, "transformer-jax"))


def absolute(path: str | os.PathLike[str]) -> str:
    """Makes a local path absolute, and leaves a URL as it is."""
    path = os.fspath(path)
    return path if "://" in path else os.path.abspath(os.path.expanduser(path))


def filesystem(location: str | os.PathLike[str]) -> tuple[Any, str]:
    """An fsspec file system without cached listings, and the path within it."""
    path = absolute(location)
    if "://" not in path:  # fsspec would take `::` in a local name for a chain of URLs.
        return LocalFileSystem(), LocalFileSystem._strip_protocol(path)
    try:
        fs, path = fsspec.core.url_to_fs(path)
    except Exception as error:  # Each kind of bucket has errors of its own, as for credentials.
        raise StorageError(f"Could not open {os.fspath(location)}: {error}") from None
    fs.invalidate_cache()
    return fs, path


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns a full disk or a missing permission into a message."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Could not write {path}: {error.strerror or error}. "
            "Free some space there or choose another place, then run the command again."
        ) from error


class Folder:
    """A local or remote folder whose files are written atomically. Names are never globs."""

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.fs, root = filesystem(location)
        self._root: str = root.rstrip("/")
        self.local = isinstance(self.fs, LocalFileSystem)
        self.path: str = self._root if self.local else absolute(location).rstrip("/")

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    def fs_path(self, name: str) -> str:
        """The path of a file in this folder, as `self.fs` expects it."""
        return f"{self._root}/{name}"

    def has(self, name: str) -> bool:
        self.fs.invalidate_cache()  # Another machine may have written since the last listing.
        try:
            with self.accessing(name):
                self.fs.info(self.fs_path(name))  # `exists` would take any failure for "no".
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def names(self, subfolder: str) -> list[str]:
        """The names directly inside a subfolder, or none if it does not exist."""
        if not self.has(subfolder):
            return []
        with self.accessing(subfolder):
            paths = {path.rstrip("/") for path in self.fs.ls(self.fs_path(subfolder), detail=False)}
        return sorted(path.rpartition("/")[2] for path in paths - {self.fs_path(subfolder)})

    def read(self, name: str) -> bytes:
        with self.accessing(name):
            return bytes(self.fs.cat_file(self.fs_path(name)))

    def read_json(self, name: str, default: Any = None) -> Any:
        """Parses a JSON file. If it is missing, returns the default, if one is given."""
        if default is not None and not self.has(name):
            return default
        try:
            return json.loads(self.read(name))
        except ValueError as error:
            raise DamagedFileError(
                f"{self / name} is damaged: it is not whole JSON ({error}). Copy it again."
            ) from None

    def make(self) -> None:
        if self.local:
            with writing(self.path):
                self.fs.makedirs(self._root, exist_ok=True)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[IO[bytes]]:
        """Opens a temporary file, and renames it once the block ends without an error."""
        self.make()
        temporary = f"{name}.{uuid.uuid4().hex[:8]}{TEMPORARY}"
        try:
            if self.local:
                with writing(self / name):
                    with open(self.fs_path(temporary), "wb") as file:
                        yield file
                    os.replace(self.fs_path(temporary), self.fs_path(name))
            else:
                with self.accessing(name), self.fs.open(self.fs_path(temporary), "wb") as upload:
                    yield upload
                with self._unless_already_there(
                    name, lambda: self.fs.open(self.fs_path(temporary))
                ):
                    self.fs.cp_file(self.fs_path(temporary), self.fs_path(name))
        finally:
            with contextlib.suppress(StorageError, NotADirectoryError):
                self.remove(temporary)

    def write(self, name: str, content: str | bytes) -> None:
        """Writes a file. Several hosts may write the same content to it at once."""
        data = content.encode() if isinstance(content, str) else content
        if self.local:
            with self.create(name) as file:
                file.write(data)
        else:
            with self._unless_already_there(name, lambda: io.BytesIO(data)):
                self.fs.pipe_file(self.fs_path(name), data)  # An upload appears whole.

    def write_json(self, name: str, value: Any) -> None:
        self.write(name, json.dumps(value, ensure_ascii=False))

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self.accessing(name):
            self.fs.rm_file(self.fs_path(name))

    def remove_tree(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), self.accessing(name):
            if self.local:
                shutil.rmtree(self.fs_path(name))
            else:
                for path in self.fs.find(self.fs_path(name)):
                    self.fs.rm_file(path)

    def rename_tree(self, name: str, new_name: str) -> None:
        old, new = self.fs_path(name), self.fs_path(new_name)
        with self.accessing(name):
            if self.local:
                os.rename(old, new)
                return
            for path in self.fs.find(old):
                self.fs.cp_file(path, new + path.removeprefix(old))
        self.remove_tree(name)

    @contextlib.contextmanager
    def accessing(self, name: str) -> Iterator[None]:
        """Turns a failed request into a `StorageError`. A missing or existing file is not one."""
        try:
            yield
        except (UserError, FileNotFoundError, FileExistsError, NotADirectoryError):
            raise
        except Exception as error:  # gcsfs's errors share no base class, and are not OSError.
            raise StorageError(
                f"Could not access {self / name}: {str(error) or type(error).__name__}. Check the "
                "permissions, the free space and the connection, then run the command again."
            ) from error

    @contextlib.contextmanager
    def _unless_already_there(self, name: str, open_content: Callable[[], Any]) -> Iterator[None]:
        """Cloud Storage takes one write a second to a name, and refuses the other hosts' with 429.
        Such a refusal does no harm if the file has the content by then."""
        try:
            with self.accessing(name):
                yield
        except FileNotFoundError:
            raise StorageError(f"Could not write {self / name}. Check the bucket's name.") from None
        except StorageError:
            if not self.has(name):
                raise
            with self.accessing(name), self.fs.open(self.fs_path(name)) as a, open_content() as b:
                there, ours = (hashlib.file_digest(file, "sha256").digest() for file in (a, b))
            if there != ours:
                raise
