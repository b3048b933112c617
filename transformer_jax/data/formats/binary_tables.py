"""The rows of Parquet, TMX and Excel files."""

import datetime
import json
import warnings
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

from transformer_jax.data.formats.headers import Row
from transformer_jax.data.formats.json_lines import Objects
from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError

XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
TMX_CODES = {"bpt", "ept", "it", "ph", "ut"}
"""Elements that hold a document's formatting codes, and not its text."""


def parquet_objects(file: File) -> Objects:
    """Yields the rows, with lists of class ids replaced by the names that `datasets` stored."""
    from pyarrow import parquet

    with file.open() as stream:
        table = parquet.ParquetFile(stream)
        stored = json.loads((table.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        names = {
            column: feature["feature"]["names"]
            for column, feature in stored.get("info", {}).get("features", {}).items()
            if isinstance(feature, dict) and "names" in feature.get("feature", {})
        }
        batches = table.iter_batches(1024, use_threads=False)
        for number, item in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
            for column, class_names in names.items():
                item[column] = [class_names[n] if n >= 0 else n for n in item[column] or []]
            yield number, item


def tmx_objects(file: File) -> Objects:
    """Each translation unit as its text in each language, with the source language first."""
    with file.open() as stream:
        languages: dict[str, str] = {}
        body, number = None, 0
        for event, element in ElementTree.iterparse(stream, ("start", "end")):
            if event == "start":
                body = element if element.tag == "body" else body
            elif element.tag == "header" and element.get("srclang", "*all*") != "*all*":
                languages[element.get("srclang", "").lower()] = ""
            elif element.tag == "tu" and body is not None:
                texts = {
                    unit.get(XML_LANG, unit.get("lang", "")).lower(): _segment(unit.find("seg"))
                    for unit in element.iter("tuv")
                }
                if not number:  # The header may say `en` where the units say `en-GB`.
                    languages = {x: "" for x in texts if x.startswith(tuple(languages))}
                languages |= dict.fromkeys(texts, "")
                yield (number := number + 1), languages | texts
                body.clear()


def _segment(element: ElementTree.Element | None) -> str:
    if element is None or element.tag in TMX_CODES:
        return ""
    return (element.text or "") + "".join(_segment(part) + (part.tail or "") for part in element)


def excel_rows(file: File) -> Iterator[Row]:
    """The rows of a workbook's one sheet that has data. A formula gives its last result."""
    import openpyxl

    with file.open() as stream:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in sheets:
            sheet.reset_dimensions()  # Some programs state too small a size.
        # A sheet with one column, beside a wider one, holds notes.
        wide = [sheet for sheet in sheets if _has_row_of(sheet, 2)]
        sheets = wide or [sheet for sheet in sheets if _has_row_of(sheet, 1)]
        if len(sheets) > 1:
            raise UserError(
                f"{file.name} has data on several sheets: {[sheet.title for sheet in sheets]}. "
                "Save each one that is needed as a file of its own."
            )
        for sheet in sheets:
            for number, row in enumerate(sheet.values, 1):
                yield number, list(map(_cell_text, row))


def _has_row_of(sheet: Any, cells: int) -> bool:
    return any(sum(value is not None for value in row) >= cells for row in sheet.values)


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime.datetime):  # Excel's times are fractions, so a little off.
        value = (value + datetime.timedelta(milliseconds=500)).replace(microsecond=0)
    return "" if value is None else str(value).replace("_x000D_", "")
