"""The objects in a JSON file: one a line, or an array of them."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from transformer_jax.errors import UserError

Objects = Iterator[tuple[int, dict[str, Any]]]
"""Each object with the number of its line or row."""
WRAPPERS = ("data", "rows", "records", "examples", "items", "instances")
"""Keys under which a document may keep its array."""


def json_objects(lines: Iterable[str], name: str, *, is_json: bool) -> tuple[Objects, str]:
    """The objects, and the unit of their numbers: `line`, or `row` for an array.

    `is_json` is true if the file's suffix says JSON, and not JSON Lines.
    """
    lines, top = iter(lines), list[str]()
    filled: list[str] = []
    for line in lines:
        top.append(line)
        filled += [line.strip()] if line.strip() else []
        if len(filled) == 2:
            break
    lines = itertools.chain(top, lines)
    first = filled[0] if filled else ""
    is_first_of_many = len(filled) == 2 and first.startswith("{") and first.endswith("}")
    is_document = is_json or first in ("{", "[") or first.startswith("[{")
    if not filled or is_first_of_many or not is_document:
        return json_lines(lines, name), "line"
    return _rows_of(_parse("".join(lines), name, 1), name), "row"


def json_lines(lines: Iterable[str], name: str) -> Objects:
    for number, line in enumerate(lines, 1):
        if line.isspace() or not line:
            continue
        if not isinstance(item := _parse(line.rstrip("\n"), name, number), dict):
            raise UserError(
                f"{name}, line {number}: not an object. Each line must hold one JSON object."
            )
        yield number, item


def _parse(text: str, name: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UserError(
            f"{name}, line {line}: not valid JSON ({getattr(error, 'msg', 'too large a value')}). "
            "Give an array of objects, or one object on each line."
        ) from None


def _rows_of(document: Any, name: str) -> Objects:
    if isinstance(document, dict):
        arrays = (document[key] for key in WRAPPERS if isinstance(document.get(key), list))
        columns = list(document.values())
        if columns and all(isinstance(c, dict) and all(map(str.isdecimal, c)) for c in columns):
            # By default, pandas writes each column as an object whose keys are the row numbers.
            document = [{key: c.get(row) for key, c in document.items()} for row in columns[0]]
        else:
            document = next(arrays, [document])
    for number, item in enumerate(document if isinstance(document, list) else [None], 1):
        if not isinstance(item, dict | str):
            raise UserError(f"{name}, row {number}: not an object. Give an array of JSON objects.")
        yield number, {"text": item} if isinstance(item, str) else item
