"""Splits CSV and tab-separated text into cells."""

import csv
import itertools
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from transformer_jax.data.formats.column_names import is_usual_name
from transformer_jax.data.formats.headers import TOP, Row
from transformer_jax.data.io.files import MAX_LINE, File
from transformer_jax.errors import UserError

DELIMITERS = [",", ";", "\t", "|"]
SAMPLE_LINES = 200
QUOTED = r'"(?:[^"]++|"")*+"'
QUOTED_TSV = re.compile(rf'(?:(?:{QUOTED}|[^"\t\n]*+)(?:[\t\n]|\Z))*+')
QUOTED_CELL = re.compile(QUOTED)
_field_limit = threading.Lock()


def split_rows(file: File, encoding: str, *, is_csv: bool) -> tuple[Iterator[Row], str]:
    """All rows, the empty ones too, and the delimiter: a tab, unless the file is CSV."""
    lines = file.table_lines(encoding)
    top = list(itertools.islice(lines, SAMPLE_LINES))
    sample, lines = [line[:10_000] for line in top], itertools.chain(top, lines)
    if is_csv:
        delimiter = _detect_delimiter(sample[:TOP])
        return _quoted_rows(lines, file.name, delimiter), delimiter
    if _was_quoted_by_a_program(sample):
        return _quoted_rows(lines, file.name, "\t"), "\t"
    return enumerate(map(_plain_cells, lines), 1), "\t"


def _detect_delimiter(top: list[str]) -> str:
    import clevercsv

    sample = "".join(top)[:10_000] or "\n"
    if stated := re.match(r"sep=(.)\n", sample):  # Excel's way to say it
        return stated[1]
    dialect = clevercsv.Detector().detect(sample, delimiters=DELIMITERS)
    commonest = max(DELIMITERS, key=lambda candidate: sum(candidate in line for line in top))
    delimiter = commonest if dialect is None else dialect.delimiter or ","
    # A header of one name shows no delimiter, whatever the cells below it hold.
    first = next((line for line in top if line.strip()), "")
    return "," if delimiter not in first and is_usual_name(first) else delimiter


def _was_quoted_by_a_program(lines: list[str]) -> bool:
    """Whether tab-separated lines follow CSV's quoting rules, and have cells that need them.

    In other tab-separated files a quotation mark is an ordinary character.
    """
    text = "".join(lines)
    match = QUOTED_TSV.match(text)
    rest = text[match.end() :] if match else text
    if rest and not (rest.startswith('"') and len(lines) == SAMPLE_LINES and '"' not in rest[1:]):
        return False
    if not (quoted := QUOTED_CELL.findall(text)):
        return False
    filled = [line for line in lines if line.strip()]
    top = filled[0].rstrip("\n").split("\t")
    is_ragged = len({line.count("\t") for line in filled}) > 1
    unquoted = QUOTED_CELL.sub("", text)
    return (
        any('""' in cell[1:-1] for cell in quoted)
        or (is_ragged and any("\n" in cell or "\t" in cell for cell in quoted))
        or all(cell[:1] == '"' and is_usual_name(cell.strip('"')) for cell in top)
        # R quotes every name and text, and Excel every cell that has a comma.
        or (len(filled) > 1 and not re.search(r"[^\W\d]", unquoted))
        or (len(quoted) > 2 and "," not in unquoted and all("," in cell for cell in quoted))
    )


def _plain_cells(line: str) -> list[str]:
    cells = line.removesuffix("\n").split("\t")
    return list(map(_without_doubled_quotes, cells)) if '""' in line else cells


def _without_doubled_quotes(cell: str) -> str:
    """Unquotes a cell that has doubled quotation marks inside, which only a program writes."""
    is_quoted = QUOTED_CELL.fullmatch(cell) and '""' in cell[1:-1]
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def _quoted_rows(lines: Iterable[str], name: str, delimiter: str) -> Iterator[Row]:
    reader: Any = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = ((reader.line_num, cells) for cells in reader)
    while True:
        # The limit on a cell's length belongs to the whole process, so it is put back each time.
        with _field_limit:
            limit = csv.field_size_limit(MAX_LINE)
            try:
                batch = list(itertools.islice(rows, 256))
            except csv.Error as error:
                raise UserError(
                    f"{name}, line {reader.line_num}: not valid CSV ({error}). Check its "
                    "quotation marks and line ends."
                ) from None
            finally:
                csv.field_size_limit(limit)
        if not batch:
            return
        yield from batch
