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

import yaml

import transformer_jax as tj
from transformer_jax.utils.settings import Settings

PACKAGE = Path(tj.__file__).parent
NOTICE = "<!-- Written by `make docs`. Edit the docstrings. -->"
COMMON = yaml.safe_load((Path(__file__).parent / "common.yaml").read_text("utf-8"))
METHODS = {
    tj.Predictor: "predict stream iter_text chat score predict_lines score_lines plot attention "
    "input_at export evaluate mean_loss",
    tj.Chat: "iter_text",
    tj.AttentionMaps: "save figure page",
    tj.Experiment: "model optimizer batches loss save",
    tj.Tokenizer: "load encode decode pieces",
    tj.TrainingEvent: "predict stop",
}
MADE_BY_THE_LIBRARY = (*METHODS, tj.UserError, tj.Task, tj.EncoderTask)


def source_tree(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def attribute_notes(kind: type) -> Iterator[tuple[str, str]]:
    """Each field of a class that has a string under it, with that string."""
    for field, note in itertools.pairwise(source_tree(kind).body):
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr):
            yield field.target.id, " ".join(note.value.value.split()).replace("|", "&#124;")


def field_notes(config: type[Settings]) -> dict[str, str]:
    bases = (base for base in config.__mro__ if issubclass(base, Settings))
    return dict(itertools.chain.from_iterable(map(attribute_notes, bases)))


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


def sections(docstring: str) -> dict[str, str]:
    """The text under `Args:`, `Attributes:` and `Example:`. The opening text has the key ""."""
    opening, *rest = re.split(r"(?m)^(Args|Attributes|Example):\n", docstring)
    found = zip(rest[::2], rest[1::2], strict=True)
    return {"": opening.strip()} | {title: textwrap.dedent(text).strip() for title, text in found}


def meanings(section: str) -> dict[str, str]:
    entries = re.findall(r"(?m)^(\w+): (.*(?:\n +.*)*)", section)
    return {name: " ".join(text.split()) for name, text in entries}


def table(heading: str, rows: dict[str, str]) -> Iterator[str]:
    if rows:
        yield from (f"| {heading} | meaning |", "|---|---|")
        yield from (f"| `{name}` | {meaning} |" for name, meaning in rows.items())
        yield ""


def signature(name: str, function: Any, described: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The call as it is written, without types, and the meaning of each of its arguments."""
    arguments = source_tree(function).args
    names = list(inspect.signature(function).parameters)
    for argument in ast.walk(arguments):
        argument.annotation = None
    written = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(arguments))
    known = COMMON["arguments"] | described
    if lacking := set(names) - {"self", "cls", *known}:
        raise ValueError(f"{name} does not describe {sorted(lacking)}. Add them under `Args:`.")
    return f"{name}({written})", {x: known[x] for x in names if x in known}


def entry(name: str, thing: Any, level: str) -> Iterator[str]:
    yield from (f"{level} `{name}`", "")
    if thing is tj.Rngs:
        yield from (
            "Flax's `nnx.Rngs`, which gives the starting weights. `tj.Rngs(0)` has seed 0.",
            "",
        )
        return
    is_class, parts = inspect.isclass(thing), sections(ast.get_docstring(source_tree(thing)) or "")
    function = thing.__init__ if is_class else inspect.unwrap(thing)
    is_ours = inspect.isfunction(function) and function.__code__.co_filename.startswith(
        str(PACKAGE)
    )
    call, arguments = "", {}
    if is_ours and thing not in MADE_BY_THE_LIBRARY:
        call, arguments = signature(name, function, meanings(parts.get("Args", "")))
        yield from ("```text", *textwrap.wrap(call, 90, subsequent_indent="    "), "```", "")
    yield from (parts[""], "") if parts[""] else ()
    yield from table("argument", arguments)
    if is_class and not issubclass(thing, Settings):
        notes = dict(attribute_notes(thing))
        yield from table("field", meanings(parts.get("Attributes", "")) | notes)
    if "Example" in parts:
        yield from ("```python", parts["Example"], "```", "")
    elif not re.search(r"Task\.|\.__call__", name):  # Their class has the example.
        raise ValueError(f"{name} has no `Example:`.")


def methods(thing: Any) -> Iterator[tuple[str, Any]]:
    if not inspect.isclass(thing) or thing is tj.Rngs:
        return
    if any("__call__" in vars(x) for x in thing.__mro__) and thing not in (tj.Encoder, tj.Decoder):
        yield "__call__", thing.__call__
    names = vars(thing) if thing in (tj.Task, tj.EncoderTask) else METHODS.get(thing, "").split()
    for name in names:
        member = getattr(vars(thing)[name], "__func__", vars(thing)[name])
        if inspect.isfunction(member) and member.__doc__ and not name.startswith("_"):
            yield name, member


def api() -> Iterator[str]:
    for name in tj.__all__:
        yield from entry(name, getattr(tj, name), "##")
        for method, member in methods(getattr(tj, name)):
            yield from entry(f"{name}.{method}", member, "###")


def pages() -> dict[str, str]:
    settings = (
        "These are the defaults under a preset. [Runs](runs.md#configs) says how to set them."
    )
    parts = {
        "settings.md": ["# Settings", "", NOTICE, "", settings, "", *settings_table(tj.Config)],
        "api.md": ["# Python API", "", NOTICE, "", COMMON["opening"], *api()],
    }
    return {name: "\n".join(lines).rstrip() + "\n" for name, lines in parts.items()}


if __name__ == "__main__":
    for page, content in pages().items():
        (Path(__file__).parent.parent / page).write_text(content, "utf-8")
