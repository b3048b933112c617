"""Writes docs/settings.md and docs/api.md from the code. `make docs` runs it."""

import ast
import inspect
import itertools
import json
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformer_jax as tj
from transformer_jax.utils.settings import Settings

PACKAGE = Path(tj.__file__).parent
NOTICE = "<!-- Written by `make docs`. Edit the docstrings. -->"
WITH_METHODS = (
    tj.TrainingEvent,
    tj.Predictor,
    tj.Run,
    tj.Experiment,
    tj.AttentionMaps,
    tj.Task,
    tj.EncoderTask,
)


def source_tree(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def field_notes(config: type[Settings]) -> dict[str, str]:
    """The string under each field."""
    return {
        field.target.id: " ".join(note.value.value.split())
        for base in config.__mro__
        if issubclass(base, Settings)
        for field, note in itertools.pairwise(source_tree(base).body)
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr)
    }


def choices(annotation: Any) -> list[Any]:
    own = typing.get_args(annotation)
    is_listed = typing.get_origin(annotation) is typing.Literal
    return list(own) if is_listed else [value for part in own for value in choices(part)]


def spelled(value: Any) -> str:
    plain = ",".join(map(str, value)) if isinstance(value, tuple) else value
    return f"`{plain if isinstance(plain, str) and plain else json.dumps(plain)}`"


def settings_table(config: type[Settings], prefix: str = "") -> Iterator[str]:
    notes, sections = field_notes(config), []
    yield from ("| key | default | meaning |", "|---|---|---|")
    for name, field in config.model_fields.items():
        if isinstance(field.default, Settings):
            sections += ["", f"## {name}", "", *settings_table(type(field.default), f"{name}.")]
            continue
        listed = ", ".join(map(spelled, choices(field.annotation)))
        meaning = notes[name] + (f" Values: {listed}." if listed else "")
        yield f"| `{prefix}{name}` | {spelled(field.default)} | {meaning} |"
    yield from sections


def entry(name: str, thing: Any, level: str) -> Iterator[str]:
    """The signature is taken as it is written, so that it reads the same in every Python."""
    function = thing.__init__ if inspect.isclass(thing) else inspect.unwrap(thing)
    yield from (f"{level} `{name}`", "")
    written = None
    if inspect.isfunction(function) and Path(inspect.getfile(function)).is_relative_to(PACKAGE):
        written = source_tree(function)
        arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(written.args))
        result = "" if inspect.isclass(thing) else f" -> {ast.unparse(written.returns)}"
        yield from (
            "```text",
            *textwrap.wrap(f"{name}({arguments}){result}", 90, subsequent_indent="    "),
            "```",
            "",
        )
    if not thing.__module__.startswith("transformer_jax"):
        yield from (f"Flax's `nnx.{name}`.", "")
        return
    for tree in [source_tree(thing), *([written] if written and inspect.isclass(thing) else [])]:
        yield from (text, "") if (text := ast.get_docstring(tree)) else ()


def api() -> Iterator[str]:
    for name in tj.__all__:
        thing = getattr(tj, name)
        yield from entry(name, thing, "##")
        if thing is not tj.Rngs and any(
            "__call__" in vars(x) for x in getattr(thing, "__mro__", ())
        ):
            yield from entry(f"{name}.__call__", thing.__call__, "###")
        for own, member in vars(thing).items() if thing in WITH_METHODS else ():
            member = getattr(member, "__func__", member)
            if inspect.isfunction(member) and member.__doc__ and not own.startswith("_"):
                yield from entry(f"{name}.{own}", member, "###")


def pages() -> dict[str, str]:
    settings = (
        "These are the defaults under a preset. [Runs](runs.md#configs) says how to set them."
    )
    names = "Each name is `tj.NAME` after `import transformer_jax as tj`."
    parts = {
        "settings.md": ["# Settings", "", NOTICE, "", settings, "", *settings_table(tj.Config)],
        "api.md": ["# Python API", "", NOTICE, "", names, "", *api()],
    }
    return {name: "\n".join(lines).rstrip() + "\n" for name, lines in parts.items()}


if __name__ == "__main__":
    for page, content in pages().items():
        (Path(__file__).parent.parent / page).write_text(content, "utf-8")
