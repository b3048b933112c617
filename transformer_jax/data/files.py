"""Finds the files that a user names, wherever they are, and reads their lines."""

import csv
import dataclasses
import hashlib
import io
import lzma
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import fsspec

from transformer_jax.errors import UserError
from transformer_jax.storage import Folder, absolute, cache_home

MAX_LINE = 2**28
"""Characters in one line."""
csv.field_size_limit(MAX_LINE)


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclasses.dataclass(frozen=True)
class File:
    name: str
    """As the user knows it."""
    fs: Any
    path: str
    stamp: str
    """Changes whenever the file does, and is known without reading it."""

    @property
    def suffix(self) -> str:
        """The format's suffix, under any compression's."""
        path = PurePosixPath(self.path.lower())
        return (path.with_suffix("") if self._compression else path).suffix

    @property
    def _compression(self) -> str | None:
        return fsspec.utils.infer_compression(self.path)

    def lines(self, encoding: str) -> Iterator[str]:
        try:
            if self._compression == "zip":
                self._check_one_member()
            with self.fs.open(self.path, "rb", compression=self._compression) as stream:
                yield from read_lines(stream, self.name, encoding)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise UserError(
                f"Could not read {self.name}: {error}. Check that it is whole and readable."
            ) from error

    def table_lines(self, encoding: str) -> Iterator[str]:
        """As `lines`, but a file without any line feed ends its rows with CR, as on old Macs."""
        for number, line in enumerate(self.lines(encoding)):
            yield from [line] if number or "\n" in line else io.StringIO(line, newline=None)

    def _check_one_member(self) -> None:
        with self.fs.open(self.path, "rb") as stream:
            if len(members := zipfile.ZipFile(stream).namelist()) != 1:
                raise UserError(f"{self.name} holds {len(members)} files. Unpack it and name one.")


def read_lines(stream: Any, name: str, encoding: str) -> Iterator[str]:
    """Lines with their line feeds, split on those alone, without byte-order marks or CRs."""
    text = io.TextIOWrapper(stream, encoding, newline="\n")
    advice = "Set data.encoding to its encoding, such as cp1252 or utf-16, or save it as UTF-8."
    try:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
            if number == 1 and "\0" in line:
                raise UserError(f"{name} holds NUL bytes, so it is not {encoding} text. {advice}")
            if len(line) == MAX_LINE:
                raise UserError(f"{name}, line {number}: over {MAX_LINE:,} characters. Split it.")
            line = line.removeprefix("\ufeff") if number == 1 else line
            yield line[:-2] + "\n" if line.endswith("\r\n") else line
    except UnicodeError:
        raise UserError(f"{name} is not {encoding} text. {advice}") from None


def without_line_feeds(lines: Iterable[str]) -> Iterator[str]:
    return (line.removesuffix("\n") for line in lines)


def split_places(spec: str) -> list[str]:
    """The comma-separated places of a setting. A path that has a comma in it stays whole."""
    return [spec] if os.path.exists(absolute(spec)) else [part.strip() for part in spec.split(",")]


def find_all(spec: str) -> list[File]:
    return [file for place in split_places(spec) for file in find(place)]


def find(place: str) -> list[File]:
    """The files of a path, folder, glob or URL, in the order of their names."""
    if urlsplit(place).scheme in ("http", "https"):
        return [_download(place)]
    try:
        fs, path = fsspec.core.url_to_fs(absolute(place))
        if fs.isdir(path):
            inside = fs.find(path)
            paths = [p for p in inside if "/." not in p.removeprefix(path.rstrip("/"))]
        else:
            paths = [path] if fs.exists(path) else [p for p in fs.glob(path) if fs.isfile(p)]
    except (ValueError, ImportError, OSError) as error:
        raise UserError(f"Could not open {place}: {error}") from error
    if not place or not paths:
        raise UserError(f"No file was found at {place!r}. Check the path.")
    if "://" in place:
        return [File(fs.unstrip_protocol(p), fs, p, digest(fs.info(p))) for p in sorted(paths)]
    return [File(p, fs, p, digest(fs.info(os.path.realpath(p)))) for p in sorted(paths)]


def _download(url: str) -> File:
    """A local copy, fetched again unless the server says that the file is the same."""
    import aiohttp

    parts = urlsplit(url)
    name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"  # without secrets
    options = {"trust_env": True, "timeout": aiohttp.ClientTimeout(connect=30, sock_read=120)}
    web = fsspec.filesystem("http", client_kwargs=options)
    folder = Folder(cache_home() / "downloads" / digest(url))
    copy = PurePosixPath(parts.path).name or "index"
    try:
        info = web.info(url)
        versions = [info.get(header) for header in ("ETag", "Last-Modified", "Content-MD5")]
        stamp = digest(url, info["size"], versions) if any(versions) else uuid.uuid4().hex
        if not (folder.has(".stamp") and folder.has(copy) and folder.read_json(".stamp") == stamp):
            with folder.create(copy) as target:
                web.get_file(url, target)
            folder.write_json(".stamp", stamp)
    except (OSError, aiohttp.ClientError) as error:
        raise UserError(
            f"Could not download {name}. Check the address and the network, "
            "or download the file yourself and give its path."
        ) from error
    return File(name, folder.fs, folder.path(copy), stamp)
