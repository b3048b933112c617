"""Finds the files that a user names, wherever they are, and reads their lines."""

import contextlib
import dataclasses
import functools
import glob
import hashlib
import io
import itertools
import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from transformer_jax.data.io import downloads, file_kinds
from transformer_jax.errors import UserError
from transformer_jax.utils.storage import absolute

MAX_LINE = 2**28
"""Characters in one line."""
HIDDEN = re.compile(r"\..*|~\$.*|__MACOSX|Thumbs\.db|desktop\.ini", re.DOTALL)
"""Names that systems and editors leave in a folder."""
RUN_FILES = re.compile(
    r"(config\.yaml|(run|task|lease|scores|tokenizer(_config)?)\.json|metrics\.jsonl"
    r"|held-out(\.[\w-]+)?\.jsonl|report\.html|chat_template\.jinja)(\.\w+\.partial)?"
    r"|(checkpoints|tensorboard)/.*"
)
"""What a run writes into its folder."""


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@dataclasses.dataclass(frozen=True)
class File:
    name: str
    """The name to show in messages."""
    fs: Any
    path: str
    stamp: str
    """A cache key that changes whenever the file does, and is known without reading it."""

    @property
    def suffix(self) -> str:
        """The format's suffix, ignoring compression. For a zip, that of the file inside."""
        path = PurePosixPath(self.path.lower())
        if self._compression == "zip" and len(self._members) == 1:
            return PurePosixPath(self._members[0].lower()).suffix or path.with_suffix("").suffix
        return (path.with_suffix("") if self._compression else path).suffix

    @property
    def identity(self) -> str:
        """A value that is equal for all names of the same file, links included."""
        return os.path.realpath(self.path) if isinstance(self.fs, LocalFileSystem) else self.name

    @property
    def _compression(self) -> str | None:
        return fsspec.utils.infer_compression(self.path)

    @functools.cached_property
    def _members(self) -> list[str]:
        with self._reading(), self.fs.open(self.path, "rb") as stream:
            names = zipfile.ZipFile(stream).namelist()
        return [name for name in names if not (name.endswith("/") or _is_hidden(name))]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # Each library has its own exceptions for a damaged file.
            raise UserError(
                f"Could not read {self.name}: {str(error).rstrip('.') or type(error).__name__}. "
                "Check that it is whole, and in the format that its name says."
            ) from error

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The decompressed bytes. Any failure while reading them becomes a message."""
        with self._reading():
            if self._compression != "zip":
                with self.fs.open(self.path, "rb", compression=self._compression) as stream:
                    yield stream
                return
            if len(self._members) != 1:
                raise UserError(
                    f"{self.name} holds {len(self._members)} files. Unpack it and name one."
                )
            with self.fs.open(self.path, "rb") as stream, zipfile.ZipFile(stream) as archive:
                yield archive.open(self._members[0])

    def lines(self, encoding: str, cut_at: int | None = None) -> Iterator[str]:
        """As `read_lines` gives them."""
        with self.open() as stream:
            if reason := file_kinds.why_not_text(stream.read(file_kinds.HEAD_BYTES)):
                raise UserError(f"{self.name} {reason}")
        with self.open() as stream:
            yield from read_lines(stream, self.name, encoding, cut_at)

    def table_lines(self, encoding: str) -> Iterator[str]:
        """Like `lines`, but splits at CR if the file has no line feed, as on old Macs."""
        lines = self.lines(encoding)
        first = next(lines, "")
        if "\r" in first and "\n" not in first:
            return (f"{line}\n" for line in first.removesuffix("\r").split("\r"))
        return itertools.chain([first] if first else [], lines)


def read_lines(stream: Any, name: str, encoding: str, cut_at: int | None = None) -> Iterator[str]:
    """Lines with their line feeds, split on those alone, without byte-order marks or CRs.

    With `cut_at`, a longer line comes in parts of about that many characters, cut between words.
    """
    text = io.TextIOWrapper(stream, encoding, newline="\n")
    advice = "Set data.encoding to its encoding, such as cp1252 or utf-16, or save it as UTF-8."
    limit, number, carried = cut_at or MAX_LINE, 1, ""
    try:
        line = text.readline(limit)
        is_cut, line = len(line) == limit, line.removeprefix("\ufeff")
        while line:
            if is_cut and not cut_at:
                raise UserError(f"{name}, line {number}: over {MAX_LINE:,} characters. Split it.")
            if "\0" in line:
                if number == 1 and line.count("\0") > 1:
                    raise UserError(
                        f"{name} holds NUL bytes, so it is not {encoding} text. {advice}"
                    )
                raise UserError(f"{name}, line {number}: a NUL byte, which is no text. Remove it.")
            if carried:
                line, carried = carried + line, ""
            if is_cut and line[-1] != "\n":
                # A space belongs to the word after it, and a CR may belong to a line feed.
                end = len(line[: line.rfind(" ", -limit // 2) + 1].rstrip(" ")) or len(line) - 1
                line, carried = line[:end], line[end:]
            else:
                number += 1
            yield line.replace("\r\n", "\n") if "\r" in line else line
            line = text.readline(limit)
            is_cut = len(line) == limit
    except UnicodeError:
        raise UserError(f"{name} is not {encoding} text. {advice}") from None
    if carried:
        yield carried


def without_line_feeds(lines: Iterable[str]) -> Iterator[str]:
    return map(str.removesuffix, lines, itertools.repeat("\n"))


def split_paths(spec: str) -> list[str]:
    """Splits a setting at its commas. A path that has a comma in it stays whole."""
    return [spec] if os.path.exists(absolute(spec)) else [part.strip() for part in spec.split(",")]


def find_all(spec: str) -> list[File]:
    return [file for location in split_paths(spec) for file in find(location)]


def find(location: str) -> list[File]:
    """The files of a path, folder, glob or URL, in the order of their names.

    A folder or glob leaves out hidden files and the folders of runs.
    """
    if downloads.is_url(location):
        path, version = downloads.download(location, digest(location))
        name = downloads.public_name(location)
        return [File(name, LocalFileSystem(), path, digest(path, version))]
    try:
        is_local = "://" not in location
        fs, path = (
            (LocalFileSystem(), absolute(location)) if is_local else fsspec.url_to_fs(location)
        )
        paths = sorted(_matches(fs, path)) if location else []
        if is_local:
            found = [File(p, fs, p, digest(fs.info(os.path.realpath(p)))) for p in paths]
        else:
            found = [File(fs.unstrip_protocol(p), fs, p, digest(fs.info(p))) for p in paths]
    except Exception as error:  # Each file system has its own exceptions.
        raise UserError(f"Could not open {location}: {error or type(error).__name__}") from error
    if not found:
        raise UserError(f"No file was found at {location!r}. Check the path.")
    return found


def _matches(fs: Any, path: str) -> list[str]:
    """Expands a glob. The leading part of the path that exists is taken literally."""
    root, pattern = path.rstrip("/") or "/", list[str]()
    while glob.has_magic(root) and not fs.exists(root):
        root, _, last = root.rpartition("/")
        pattern.insert(0, last)
    if not pattern and not fs.isdir(root):
        return [root] if fs.exists(root) else []
    max_depth = len(pattern) if pattern and not any("**" in part for part in pattern) else None
    root = fs.info(root or "/")["name"].rstrip("/") if fs.isdir(root or "/") else root
    inside = [found.removeprefix(f"{root}/") for found in fs.find(root or "/", maxdepth=max_depth)]
    names = _without_runs(fs, root, inside)
    if pattern:
        matcher = re.compile(fsspec.utils.glob_translate("/".join(pattern)))
        names = [name for name in names if matcher.match(name) and fs.isfile(f"{root}/{name}")]
    asks_for_hidden = any(part.startswith(".") for part in pattern)
    return [f"{root}/{name}" for name in names if asks_for_hidden or not _is_hidden(name)]


def _without_runs(fs: Any, root: str, names: list[str]) -> list[str]:
    """Leaves out run folders. If `root` is itself a run, leaves out only the run's files."""
    configs = (name for name in names if PurePosixPath(name).name == "config.yaml")
    runs = [c for c in configs if b"format_version:" in fs.cat_file(f"{root}/{c}")]
    for folder in (config.removesuffix("config.yaml") for config in runs):
        is_own = re.compile(re.escape(folder)).match if folder else RUN_FILES.fullmatch
        names = [name for name in names if not is_own(name)]
    return names


def _is_hidden(relative_path: str) -> bool:
    return any(map(HIDDEN.fullmatch, relative_path.split("/")))
