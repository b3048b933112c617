"""From a command's arguments and standard input to values, and from results to its output."""

import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import transformer_jax as tj
from transformer_jax.errors import UserError, printable


def members(model: str) -> list[str]:
    from transformer_jax.data.io.files import split_paths

    return split_paths(model)


def parse_settings(pairs: list[str] | None) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for pair in pairs or []:
        key, equals, value = pair.partition("=")
        if not equals:
            raise UserError(f"{pair!r} is not a setting. Write KEY=VALUE, as in train.steps=100.")
        overrides.pop(key, None)  # The order counts: the one given last decides.
        overrides[key] = None if value in ("", "null") else value
    return overrides


def read_inputs(predictor: "tj.Predictor", paths: list[str], stdin: bool) -> Iterable[str]:
    from transformer_jax.data.io import files

    if not stdin:
        return itertools.chain(*map(predictor.task.inputs_at, paths))
    encoding = predictor.config.data.encoding
    return files.without_line_feeds(files.read_lines(sys.stdin.buffer, "Standard input", encoding))


def table(rows: Mapping[str, Any]) -> str:
    width = max(map(len, rows))
    return "\n".join(
        f"{name:{width}}  {round(value, 4) if isinstance(value, float) else value}"
        for name, value in rows.items()
    )


def show(text: str, end: str = "\n") -> None:
    """A pipe or a file gets the exact text, and a terminal no control characters."""
    from transformer_jax.hardware import process

    if process.host()[0] == 0:
        print(printable(text) if sys.stdout.isatty() else text, end=end, flush=True)
