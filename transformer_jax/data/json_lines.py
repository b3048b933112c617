"""Picks the wanted keys out of JSON Lines."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from transformer_jax.data.columns import indices_of, known_columns, unclear
from transformer_jax.data.conversations import canonical_json
from transformer_jax.data.files import File
from transformer_jax.data.tables import Record
from transformer_jax.errors import UserError


def read_jsonl(
    file: File, encoding: str, columns: list[str] | None, usual: Sequence[str]
) -> Iterator[Record]:
    objects = json_lines(file.table_lines(encoding), file.name)
    return read_objects(objects, file.name, columns, usual)


def json_lines(lines: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    advice = "Each line must hold one JSON object."
    lines = iter(lines)
    for number, line in enumerate(lines, 1):
        if number == 1 and name.endswith(".json") and line.lstrip().startswith("["):
            yield from enumerate(json.loads(line + "".join(lines)), 1)
            return
        if not line.strip():
            continue
        try:
            item = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{name}, line {number}: not valid JSON ({error.msg}). {advice}"
            ) from None
        if not isinstance(item, dict):
            raise UserError(f"{name}, line {number}: not an object. {advice}")
        yield number, item


def read_objects(
    objects: Iterable[tuple[int, Any]], name: str, columns: list[str] | None, usual: Sequence[str]
) -> Iterator[Record]:
    """The first object's keys serve as the header."""
    keys: list[str] = []
    for number, item in objects:
        if isinstance(item.get("translation"), Mapping):  # the layout of Hugging Face's data sets
            item = item["translation"]
        if not keys:
            header = list(item)
            if not columns and len(header) != len(usual) and not known_columns(header, usual):
                raise unclear(name, f"its keys are {', '.join(header)}", usual)
            keys = [header[i] for i in indices_of(name, header, columns, usual)]
        where = f"{name}, line {number}"
        if usual == ("messages",):
            yield (canonical_json(item.get(keys[0]), where),)
        elif usual == ("source", "target") and not columns and "instruction" in item:
            parts = (item.get(key) for key in ("instruction", "input", "context"))
            yield "\n\n".join(filter(None, parts)), _text(item, keys[1], where)
        else:
            yield tuple(_text(item, key, where) for key in keys)


def _text(item: Mapping[str, Any], key: str, where: str) -> str:
    if key not in item:
        raise UserError(f"{where}: there is no {key!r}. Give every line the same keys.")
    value = "" if item[key] is None else item[key]
    if isinstance(value, list | dict):
        raise UserError(f"{where}: {key!r} is not text. Name a key that is, with data.columns.")
    try:
        return (value if isinstance(value, bytes) else str(value).encode()).decode()
    except UnicodeError:
        raise UserError(f"{where}: {key!r} holds half of a character. Mend that line.") from None
