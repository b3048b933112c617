"""The one exception for problems that the user can fix."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Its message names the cause and the fix. The command line prints it and exits with 2."""


def suggest(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them all."""
    names = sorted(known)
    if near := difflib.get_close_matches(wrong, names, n=1, cutoff=0.7):
        return f"Did you mean {near[0]}?"
    return f"Choose from: {', '.join(names)}."
