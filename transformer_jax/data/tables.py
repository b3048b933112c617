"""The one reader of CSV and tab-separated text."""

import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from transformer_jax.data.columns import has_all, indices_of, known_columns, unclear
from transformer_jax.data.files import File, without_line_feeds
from transformer_jax.errors import UserError

Record = tuple[str, ...]
Row = tuple[int, list[str]]
"""A line number and its cells."""
TOP = 20
"""The lines in which the delimiter and the header are looked for."""


class Table(NamedTuple):
    header: list[str] | None
    rows: Iterator[Row]
    """Without the empty ones."""
    delimiter: str


def open_table(
    file: File,
    encoding: str,
    columns: Sequence[str] | None,
    is_header: Callable[[list[str]], object],
    *,
    is_csv: bool,
    least: int = 2,
) -> Table:
    """CSV has a header, with `least` cells or more. Tab-separated text has one only if it is named
    in `columns` or known by `is_header`, and unless that is quoted, quotation marks are text."""
    lines = file.table_lines(encoding)
    top = list(itertools.islice(lines, TOP))
    delimiter = _detect_delimiter(top) if is_csv else "\t"
    cells = [[cell.strip().strip('"') for cell in line[:10_000].split(delimiter)] for line in top]
    filled = [sum(map(bool, row)) for row in cells]
    if names := [column for column in columns or [] if not column.isdecimal()]:
        at = next((i for i, row in enumerate(cells) if has_all(row, names)), None)
    else:
        at = next((i for i, row in enumerate(cells) if is_header(row)), None)
        if at and max(filled[:at]) >= filled[at]:  # A title has fewer cells than its table.
            if not columns:
                raise UserError(
                    f"{file.name}, line {at + 1}: this looks like the header, but there are full "
                    "rows above it. Remove those, or choose the columns with data.columns."
                )
            at = None
    if at is None and (is_csv or names):
        at = next((i for i, count in enumerate(filled) if count >= least), 0)
    first = at or 0
    rest, opening = itertools.chain(top[first:], lines), "".join(top[first : first + 1])
    if is_csv or (at is not None and opening.startswith('"')):
        delimiter = delimiter if delimiter in opening else ","  # One column shows no delimiter.
        rows = _quoted_rows(rest, file.name, delimiter, first)
    else:
        rows = _filled(enumerate((x.split("\t") for x in without_line_feeds(rest)), first + 1))
    return Table(None if at is None else next(rows, (0, []))[1], rows, delimiter)


def read_table(
    file: File, encoding: str, columns: list[str] | None, usual: Sequence[str]
) -> Iterator[Record]:
    """The cells of `columns`, or without those, of the columns that have the `usual` content."""
    header, rows, _ = open_table(
        file,
        encoding,
        columns,
        lambda row: known_columns(row, usual),
        is_csv=file.suffix == ".csv",
        least=min(len(usual), 2),
    )
    indices: list[int] = []
    for number, cells in rows:
        first = not indices
        indices = indices or indices_of(file.name, header, columns, usual)
        if max(indices) >= len(cells):
            raise UserError(
                f"{file.name}, line {number}: {len(cells)} column(s), where {max(indices) + 1} are "
                "needed. Separate the columns with tabs (or commas, in a .csv file), "
                "or give two aligned files as SOURCE,TARGET."
            )
        guessed = first and not (columns or known_columns(header or [], usual))
        if guessed and len(cells) > len(usual) and cells[indices[0]].isdecimal():
            raise unclear(file.name, f"its first column holds a number, {cells[indices[0]]}", usual)
        yield tuple(cells[i] for i in indices)


def _detect_delimiter(top: list[str]) -> str:
    import clevercsv

    sample = "".join(top)[:10_000] or "\n"
    dialect = clevercsv.Detector().detect(sample, delimiters=list(",;\t|"))
    return (dialect and dialect.delimiter) or ","


def _quoted_rows(lines: Iterable[str], name: str, delimiter: str, skipped: int) -> Iterator[Row]:
    """The first is the header, and no other has more cells."""
    reader: Any = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width = 0
    try:
        for number, cells in _filled((skipped + reader.line_num, cells) for cells in reader):
            width = width or len(cells)
            if any(cell.strip() for cell in cells[width:]):
                raise UserError(
                    f"{name}, line {number}: {len(cells)} cells under a header of {width}. "
                    f'Put "quotation marks" around text that holds {delimiter!r}.'
                )
            yield number, cells
    except csv.Error as error:
        raise UserError(
            f"{name}, line {skipped + reader.line_num}: not valid CSV ({error}). Check its "
            "quotation marks and line ends."
        ) from None


def _filled(rows: Iterable[Row]) -> Iterator[Row]:
    return (row for row in rows if any(cell.strip() for cell in row[1]))
