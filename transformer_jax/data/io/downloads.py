"""Keeps a local copy of a file that is at an http(s) address."""

import logging
import uuid
from http.client import responses
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple
from urllib.parse import urlsplit

import fsspec

from transformer_jax.errors import UserError, check_not_redacted
from transformer_jax.utils.storage import Folder, cache_home

log = logging.getLogger(__name__)

CONNECT_SECONDS, READ_SECONDS = 30, 120
STAMP = ".stamp"


class Download(NamedTuple):
    path: str
    version: str
    """Changes whenever the file does."""


class _FetchError(Exception):
    """Says what went wrong without the address, which libraries print with its secrets."""

    def __init__(self, error: BaseException) -> None:
        import aiohttp

        while isinstance(error, FileNotFoundError) and error.__cause__:
            error = error.__cause__  # fsspec reports any failed request as a missing file.
        status = 404 if isinstance(error, FileNotFoundError) else getattr(error, "status", None)
        self.is_temporary = not status or status == 429 or status >= 500
        if isinstance(error, TimeoutError):
            cause = "the server did not answer in time"
        elif isinstance(error, aiohttp.ClientSSLError):
            cause = "the server's certificate could not be verified"
        elif isinstance(error, aiohttp.ClientConnectorError):
            cause = f"there is no connection to the server ({error.strerror})"
        elif isinstance(error, ValueError):
            cause = "the address is not valid"
        elif status:
            cause = f"the server answered {status} {responses.get(status, '')}".rstrip()
        else:
            cause = f"the transfer broke off ({type(error).__name__})"
        super().__init__(cause)


def is_url(path: str) -> bool:
    return path.lower().startswith(("http://", "https://"))


def public_name(url: str) -> str:
    """An address without its user, password and query."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def download(url: str, key: str) -> Download:
    """Fetches the file again unless the server says that it is the same, or cannot be reached.

    `key` names the copy's folder in the cache.
    """
    check_not_redacted(url)
    folder = Folder(cache_home() / "downloads" / key)
    name = PurePosixPath(urlsplit(url).path).name or "index"
    version = (
        folder.read(STAMP).decode(errors="replace")
        if folder.has(STAMP) and folder.has(name)
        else ""
    )
    try:
        if (latest := _version(url)) != version:
            with folder.create(name) as target:
                _fetch(url, target)
            folder.write(STAMP, version := latest)
    except _FetchError as error:
        problem = f"Could not download {public_name(url)}: {error}."
        if not (version and error.is_temporary):
            advice = "Try again later" if error.is_temporary else "Check the address and its access"
            raise UserError(
                f"{problem} {advice}, or download the file yourself and give its path."
            ) from None
        log.warning("%s The copy from an earlier download is used.", problem)
    return Download(folder.fs_path(name), version)


def _web() -> Any:
    import aiohttp

    timeout = aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=READ_SECONDS)
    return fsspec.filesystem("http", client_kwargs={"trust_env": True, "timeout": timeout})


def _version(url: str) -> str:
    try:
        info = _web().info(url)
    except Exception as error:
        raise _FetchError(error) from None
    versions = [info.get(header) for header in ("ETag", "Last-Modified", "Content-MD5")]
    return repr((info["size"], versions)) if any(versions) else uuid.uuid4().hex


def _fetch(url: str, target: IO[bytes]) -> None:
    import aiohttp

    try:
        _web().get_file(url, target)
    except (aiohttp.ClientError, TimeoutError, FileNotFoundError) as error:
        raise _FetchError(error) from None
