"""Picks the wanted columns out of tab-separated text, CSV and JSON Lines."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from transformer_jax.data.files import without_line_feeds
from transformer_jax.errors import UserError

Record = tuple[str, ...]
Row = tuple[int, list[str]]
"""A line number and its cells."""


OTHER_NAMES = {
    ("text",): ["sentence", "content"],
    ("source", "target"): [
        *("src tgt", "input output", "input target", "instruction output", "question answer"),
        *("prompt answer", "prompt completion", "prompt response"),
        *("article summary", "article highlights", "document summary", "text summary"),
    ],
    ("text", "label"): ["sentence label", "review label", "text sentiment", "review sentiment"],
    ("file", "label"): ["image label", "path label", "file_name label", "filename label"],
    ("file", "text"): [
        *("audio text", "path text", "path sentence", "file_name text", "file_name transcription"),
        *("filename text", "file transcript", "audio transcript"),
    ],
    ("sequence", "labels"): ["input dssp3", "sequence label"],
    ("user", "item", "time"): [
        *("user item timestamp", "user item date", "user_id item_id timestamp"),
        *("user_id item_id time", "userid itemid timestamp", "userid movieid timestamp"),
    ],
    ("sentence1", "sentence2", "label"): [
        *(
            "sentence1 sentence2 gold_label",
            "sentence1 sentence2 score",
            "premise hypothesis label",
        ),
        *("question sentence label", "question1 question2 label", "text1 text2 label"),
        "question1 question2 is_duplicate",
    ],
}
"""Headers that need no `data.columns`, beside the usual names themselves."""


def known_columns(header: Sequence[str], usual: Sequence[str]) -> list[str] | None:
    titles = {title.strip().casefold() for title in header}
    options = [list(usual), *(names.split() for names in OTHER_NAMES.get(tuple(usual), []))]
    return next((names for names in options if titles.issuperset(names)), None)


def csv_rows(lines: Iterable[str], columns: int) -> Any:
    """A `csv.reader` at the header, which tells the delimiter. A title has too few cells."""
    lines = iter(lines)
    top = list(itertools.islice(lines, 10))

    def delimiter(line: str) -> str:
        return max(",;\t|", key=line.count)

    def is_header(line: str) -> bool:
        return sum(bool(cell.strip()) for cell in line.split(delimiter(line))) >= min(columns, 2)

    first = next((i for i, line in enumerate(top) if is_header(line)), 0)
    how: dict[str, Any] = {"delimiter": delimiter("".join(top[first : first + 1]))}
    rest = itertools.chain(["\n"] * first, top[first:], lines)  # so that line numbers stay true
    return csv.reader(rest, skipinitialspace=True, strict=True, **how)


def parse_columns(setting: str | None, usual: Sequence[str]) -> list[str] | None:
    if setting is None:
        return None
    columns = [column.strip() for column in setting.split(",")]
    if len(columns) != len(usual):
        raise UserError(
            f"data.columns={setting} names {len(columns)} column(s), and this task needs "
            f"{len(usual)}: {' and '.join(usual)}."
        )
    return columns


def read_tsv(
    lines: Iterable[str], name: str, columns: list[str] | None, usual: Sequence[str]
) -> Iterator[Record]:
    """Quotation marks are ordinary characters. A header needs named columns, or known names."""
    rows = _filled(enumerate((line.split("\t") for line in without_line_feeds(lines)), 1))
    named = columns is not None and not all(column.isdecimal() for column in columns)
    for first in itertools.islice(rows, 1):
        if named or known_columns(first[1], usual):
            yield from _pick(rows, name, first[1], columns, usual)
        else:
            yield from _pick(itertools.chain([first], rows), name, None, columns, usual)


def read_csv(
    lines: Iterable[str], name: str, columns: list[str] | None, usual: Sequence[str]
) -> Iterator[Record]:
    reader = csv_rows(lines, len(usual))

    def checked(rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
        for number, cells in rows:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{name}, line {number}: {len(cells)} cells under a header of {len(header)}. "
                    f'Put "quotation marks" around text that holds {reader.dialect.delimiter!r}.'
                )
            yield number, cells

    try:
        rows = _filled((reader.line_num, cells) for cells in reader)
        for _, header in itertools.islice(rows, 1):
            yield from _pick(checked(rows, header), name, header, columns, usual)
    except csv.Error as error:
        raise UserError(
            f"{name}, line {reader.line_num}: not valid CSV ({error}). Check its quotation marks "
            "and line ends."
        ) from None


def read_jsonl(
    lines: Iterable[str], name: str, columns: list[str] | None, usual: Sequence[str]
) -> Iterator[Record]:
    return read_objects(json_lines(lines, name), name, columns, usual)


def json_lines(lines: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    advice = "Each line must hold one JSON object."
    for number, line in enumerate(lines, 1):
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
                raise _unclear(name, f"its keys are {', '.join(header)}", usual)
            keys = [header[i] for i in indices_of(name, header, columns, usual)]
        yield tuple(_text(item, key, f"{name}, line {number}") for key in keys)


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


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if any(cell.strip() for cell in row[1]))


def _pick(
    rows: Iterator[Row],
    name: str,
    header: list[str] | None,
    columns: list[str] | None,
    usual: Sequence[str],
) -> Iterator[Record]:
    indices: list[int] = []
    for number, cells in rows:
        first = not indices
        indices = indices or indices_of(name, header, columns, usual)
        if max(indices) >= len(cells):
            raise UserError(
                f"{name}, line {number}: {len(cells)} column(s), where {max(indices) + 1} are "
                "needed. Separate the columns with tabs (or commas, in a .csv file), "
                "or give two aligned files as SOURCE,TARGET."
            )
        guessed = first and not (columns or known_columns(header or [], usual))
        if guessed and len(cells) > len(usual) and cells[indices[0]].isdecimal():
            raise _unclear(name, f"its first column holds a number, {cells[indices[0]]}", usual)
        yield tuple(cells[i] for i in indices)


def indices_of(
    name: str, header: list[str] | None, columns: list[str] | None, usual: Sequence[str]
) -> list[int]:
    titles = [title.strip().casefold() for title in header or []]
    if columns is None:
        columns = known_columns(titles, usual) or list(map(str, range(len(usual))))
    for column in columns:
        known = int(column) < len(titles) if column.isdecimal() else column.casefold() in titles
        if header is not None and not known:
            raise UserError(
                f"{name} has no column {column!r}: its header is {header}. "
                f"Choose the {' and '.join(usual)} with data.columns."
            )
    return [int(c) if c.isdecimal() else titles.index(c.casefold()) for c in columns]


def _unclear(name: str, reason: str, usual: Sequence[str]) -> UserError:
    return UserError(
        f"It is not clear where {name} has its {' and '.join(usual)}: {reason}. "
        "Choose with data.columns, by name or 0-based number."
    )
