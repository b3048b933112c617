"""The exception for problems that the user can fix, and functions that make messages safe."""

import difflib
import re
from collections.abc import Iterable

REDACTED = "***"
MIN_LIKENESS = 0.74
# The second alternative matches a password that has a slash in it, but not `host:port/`.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:\[]+:(?!\d+/)[^\s@]*)@")
_QUERY = re.compile(r"((?:https?|ftp)://[^\s?]*\?)([^\s,]+)", re.IGNORECASE)
_PUBLIC_PARAMETERS = {"dl", "download", "export", "format", "raw"}
"""These only ask a server for the file itself. Any other parameter may be a token."""
_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"
}


class UserError(Exception):
    """A problem that the user can fix. The command line prints its message and exits with 2.

    Example:
        try:
            tj.load_config("translation", {"model.widht": 64})
        except tj.UserError as error:
            advice = str(error)
    """

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(str(message)))


def redact(text: str) -> str:
    """The text with `***` in place of each URL's user, password and query values."""

    def redact_parameter(parameter: str) -> str:
        name, _, value = parameter.partition("=")
        if name in _PUBLIC_PARAMETERS:
            return parameter
        return f"{name}={REDACTED}" if value.strip("=") else REDACTED

    text = _CREDENTIALS.sub(f"{REDACTED}@", text)
    return _QUERY.sub(lambda url: url[1] + "&".join(map(redact_parameter, url[2].split("&"))), text)


def check_not_redacted(spec: str) -> None:
    """Refuses an address from a run's config whose secret was left out."""
    if "://" in spec and any(part in spec for part in ("://***@", "?***", "=***", "&***")):
        raise UserError(
            f"The run keeps {spec} without its password or token. Give that setting again, with "
            "the whole address."
        )


def printable(text: str) -> str:
    """The text with control characters spelled out, so that a terminal does not obey them."""
    return text.translate(_CONTROL_CHARACTERS)


def suggest(wrong: str, valid: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name if one is close, or else lists the choices."""
    names = sorted(valid)
    nearest = max(names, key=lambda name: _likeness(wrong, name), default="")
    if wrong and _likeness(wrong, nearest) >= MIN_LIKENESS:
        return f"Did you mean {nearest}?"
    if len({name.partition(".")[0] for name in names if "." in name}) > 1 and len(names) > 20:
        names = sorted({re.sub(r"\..*", ".*", name) for name in names})
    return f"Choose from: {', '.join(names)}."


def _likeness(wrong: str, name: str) -> float:
    """From 0 to 1. A setting's section, such as `model.`, does not make it like another."""
    pairs = (wrong, name), (wrong.rpartition(".")[2], name.rpartition(".")[2])
    whole, last = (
        difflib.SequenceMatcher(None, a.casefold(), b.casefold()).ratio() for a, b in pairs
    )
    return last - (1 - whole) / 100  # Between equal endings, the whole name decides.
