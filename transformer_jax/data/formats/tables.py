"""Opens a file of any tabular format as a header and rows."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from transformer_jax.data.formats import binary_tables, delimited
from transformer_jax.data.formats.headers import Row, find_header
from transformer_jax.data.formats.json_lines import Objects, json_objects
from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError

Record = tuple[str, ...]
JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
OBJECT_SUFFIXES = {*JSON_SUFFIXES, ".parquet", ".pq", ".tmx"}
"""Formats in which each row names its own values."""
SHEET_SUFFIXES = {".csv", ".xlsx", ".xlsm"}
TABLE_SUFFIXES = {".tsv", *SHEET_SUFFIXES, *OBJECT_SUFFIXES}
SAMPLE_ROWS = 200
"""The number of rows that are examined to find the header and choose the columns."""
MISSING: Any = type("Missing", (), {"__bool__": lambda _: False, "__str__": lambda _: ""})()
"""The value of a key that an object lacks."""


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    header: list[str] | None
    """In a table of objects, it grows when a later object has a new key."""
    sample: list[list[Any]]
    """The cells of the first rows, which `rows` gives too."""
    rows: Iterator[tuple[int, list[Any]]]
    """Each row that is not empty, with its number."""
    unit: str = "line"
    """What a message calls a row."""
    delimiter: str | None = None
    has_objects: bool = False
    """Whether the cells may be of any type, and not only strings."""

    def where(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def open_table(
    file: File,
    encoding: str,
    columns: Sequence[str] | None = None,
    is_header: Callable[[list[str]], bool] = lambda _: False,
    *,
    is_csv: bool = False,
) -> Table:
    """Opens a file as a table.

    `columns` is what the user named, and `is_header` recognises a header by its names. With
    `is_csv`, text is read as CSV whatever the file's suffix.
    """
    if file.suffix in OBJECT_SUFFIXES:
        return from_objects(file.name, *read_objects(file, encoding))
    rows, delimiter = read_cells(file, encoding, is_csv=is_csv)
    expected = is_csv or file.suffix in SHEET_SUFFIXES
    return from_cells(file.name, rows, delimiter, columns, is_header, header_expected=expected)


def read_objects(file: File, encoding: str) -> tuple[Objects, str]:
    """The objects of a file with one of OBJECT_SUFFIXES, and their unit, such as `line`."""
    if file.suffix in JSON_SUFFIXES:
        return json_objects(file.table_lines(encoding), file.name, is_json=file.suffix == ".json")
    if file.suffix == ".tmx":
        return binary_tables.tmx_objects(file), "unit"
    return binary_tables.parquet_objects(file), "row"


def read_cells(
    file: File, encoding: str, *, is_csv: bool = False
) -> tuple[Iterator[Row], str | None]:
    """All rows of a sheet or of delimited text, the empty ones too, and any delimiter."""
    if file.suffix in SHEET_SUFFIXES - {".csv"}:
        return binary_tables.excel_rows(file), None
    return delimited.split_rows(file, encoding, is_csv=is_csv or file.suffix == ".csv")


def from_cells(
    name: str,
    rows: Iterator[Row],
    delimiter: str | None,
    columns: Sequence[str] | None,
    is_header: Callable[[list[str]], bool],
    *,
    header_expected: bool,
) -> Table:
    rows = (row for row in rows if row[1] and (row[1][0].strip() or "".join(row[1]).strip()))
    top = list(itertools.islice(rows, SAMPLE_ROWS))
    top = top[1:] if top and top[0][1][0] == "sep=" else top
    header_index = find_header(name, top, columns, is_header, expected=header_expected)
    header, top = (
        (None, top) if header_index is None else (top[header_index][1], top[header_index + 1 :])
    )
    sample = [cells for _, cells in top if cells != header]
    if header is None and sample:
        # Cells past the usual width are errors in their rows, and not a further column.
        width = Counter(map(len, sample)).most_common(1)[0][0]
        sample = [cells[:width] for cells in sample]
    unit = "line" if delimiter else "row"
    return Table(name, header, sample, itertools.chain(top, rows), unit, delimiter)


def from_objects(name: str, objects: Objects, unit: str) -> Table:
    header: list[str] = []
    seen_keys: set[str] = set()

    def cells_of(item: Mapping[str, Any]) -> list[Any]:
        if isinstance(item.get("translation"), dict):  # the layout of Hugging Face's data sets
            item = item["translation"]
        if not item.keys() <= seen_keys:
            header.extend(key for key in item if key not in seen_keys)
            seen_keys.update(item)
        return [item.get(key, MISSING) for key in header]

    rows = ((number, cells_of(item)) for number, item in objects)
    top = list(itertools.islice(rows, SAMPLE_ROWS))
    sample = [cells for _, cells in top]
    return Table(name, header, sample, itertools.chain(top, rows), unit, has_objects=True)


def check_width(table: Table, number: int, cells: list[str], width: int) -> None:
    """Refuses a row of text that has more cells than its table has columns."""
    if not any(cell.strip() for cell in cells[width:]):
        return
    usual = "under a header of" if table.header else "where other lines have"
    advice = f'Put "quotation marks" around text that holds {table.delimiter!r}.'
    if table.delimiter == "\t":
        advice = "Remove the tab from its text."
    elif table.delimiter is None:
        advice = "Give each column a name."
    raise UserError(f"{table.where(number)}: {len(cells)} cells {usual} {width}. {advice}")
