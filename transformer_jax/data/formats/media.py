"""Finds pictures and recordings: in folders, in archives, or named in a table."""

import hashlib
import logging
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO, TypeVar

from transformer_jax.data.formats import sources
from transformer_jax.data.io import files
from transformer_jax.data.io.downloads import is_url
from transformer_jax.errors import UserError
from transformer_jax.utils.storage import cache_home, writing

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")
ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


def find(path: str, suffixes: Collection[str], found: list[files.File] | None = None) -> list[str]:
    """The paths with one of `suffixes` in a folder, archive or glob.

    A single file is taken whatever its suffix. Pass `found` to choose among only some of the files
    at `path`.
    """
    found = found or files.find(path)
    if len(found) == 1 and found[0].path.lower().endswith(ARCHIVES):
        found = files.find(_unpacked(found[0]))
    elif len(found) == 1 and not os.path.isdir(path):
        return [path if is_url(path) else found[0].name]
    matching = [file.name for file in found if file.suffix in suffixes]
    if not matching:
        raise UserError(f"{path} has no file that ends in {', '.join(suffixes)}. Check the path.")
    if others := [file.name for file in found if file.suffix not in suffixes]:
        log.warning("Left out %d file(s) of another kind, such as %r.", len(others), others[0])
    return matching


def _unpacked(archive: files.File) -> str:
    folder = cache_home() / "unpacked" / archive.stamp
    if not folder.exists():
        with writing(str(folder)):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                copy = Path(scratch, PurePosixPath(archive.path).name.lower())
                archive.fs.get_file(archive.path, str(copy))
                try:
                    safely = {} if copy.suffix == ".zip" else {"filter": "data"}
                    shutil.unpack_archive(copy, Path(scratch, "all"), **safely)  # type: ignore[arg-type]
                except (shutil.ReadError, tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
                    raise UserError(f"Could not unpack {archive.name}: {error}.") from None
                if Path(scratch, "all").exists() and not folder.exists():
                    Path(scratch, "all").rename(folder)
    return str(folder)


def opened(path: str | os.PathLike[str]) -> IO[bytes]:
    found = files.find(os.fspath(path))
    if len(found) > 1:
        raise UserError(f"{os.fspath(path)} holds {len(found)} files, where one is needed.")
    try:
        return found[0].fs.open(found[0].path, "rb")
    except OSError as error:
        raise UserError(f"Could not read {found[0].name}: {error.strerror or error}.") from None


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def beside(table: str, name: str) -> str:
    """Resolves a path from a table's cell, relative to the table's folder."""
    name = name.strip().replace("\\", "/")
    is_whole = os.path.isabs(name) or "://" in name or name.startswith("tfds:")
    return name if is_whole else f"{os.path.dirname(table)}/{name}"


def with_paths(rows: Iterable[sources.Located]) -> list[tuple[str, str]]:
    """The (path, text) of each row, with the path resolved."""
    return [(beside(row.table.name, row.record[0]), row.record[1].strip()) for row in rows]


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
