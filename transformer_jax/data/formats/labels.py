"""Reads a split's labels, merges their spellings, and refuses cells that are not labels."""

import contextlib
import itertools
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from transformer_jax.data.formats.column_names import key
from transformer_jax.data.formats.numbers import number, read_numbers
from transformer_jax.data.formats.sources import Located
from transformer_jax.errors import UserError

TOTAL = re.compile(
    r"(?i)\W*((grand |sub)?totals?|sum|summe|gesamt|average|mean|итого|合计|合計)\W*"
)
NO_VALUE = {"nan", "na", "n/a", "#n/a", "null", "none", "?", "-"}
SCORE_NAMES = {"score", "similarity", "rating"}
ONE_NUMBER = re.compile(r"\d+,\d+|\d{1,3}(,\d{3})+")
"""Digits whose commas could be a decimal mark or part the thousands."""
LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|(\d+(?=\s)|[^\s,;|][^,;|]*)""")
"""An item between brackets, as Python and NumPy print them."""


def label_key(label: str) -> str:
    """Normalises a label, so that `Good` equals `good`, and `1` equals `1.0`."""
    if whole := re.fullmatch(r"(-?\d+)\.0+", label):
        return whole[1]
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split()).removesuffix(".")


def one_spelling(labels: Sequence[str]) -> list[str]:
    """Each label in the most frequent spelling of its class."""
    counts = Counter(labels)
    spellings: dict[str, str] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(label_key(label), label)
    if len(spellings) < len(counts):
        spellings |= {name: name for name in spellings if name.isdecimal()}
    chosen = {label: spellings[label_key(label)] for label in counts}
    return [chosen[label] for label in labels]


def are_scores(labels: Sequence[str] | set[str]) -> bool:
    """Whether the labels are numbers with fractions, which are predicted by regression."""
    numbers = [number(label) for label in set(labels)]
    return all(map(math.isfinite, numbers)) and not all(n.is_integer() for n in numbers)


def json_list(label: str) -> list[str] | None:
    """The items, if the label is a JSON list."""
    with contextlib.suppress(ValueError, RecursionError):
        if label.startswith("["):
            return [str(item).strip() for item in json.loads(label)]
    return None


def split_labels(cell: str) -> list[str]:
    """The labels in a list, or between commas, semicolons or bars."""
    if (items := json_list(cell)) is None and cell.startswith("[") and cell.endswith("]"):
        items = ["".join(groups) for groups in LIST_ITEM.findall(cell[1:-1])]
    elif items is None:
        items = re.split("[,;|]", cell)
    return [name for item in items if (name := item.strip())]


def read_label_lists(rows: Sequence[Located]) -> list[str] | None:
    """Each record's labels as a JSON list, or None unless some cell clearly holds a list."""
    cells = [row.record[-1].strip() for row in rows]
    counts = Counter(cells)
    if not any(
        json_list(cell) is not None
        or (_lists_several(cell, counts, row) and not ONE_NUMBER.fullmatch(cell))
        for row, cell in zip(rows, cells, strict=True)
    ):
        return None
    lists = list(map(split_labels, cells))
    for row, names in zip(rows, lists, strict=True):
        if len(set(names)) < len(names):
            raise UserError(
                f"{row.where}: {row.record[-1][:60]!r} repeats a label. List the names or numbers "
                "of the labels that apply, and not a 0 or 1 for each label."
            )
    spelled = iter(one_spelling(list(itertools.chain(*lists))))
    return [json.dumps([next(spelled) for _ in names], ensure_ascii=False) for names in lists]


def read_labels(rows: Sequence[Located]) -> list[str]:
    """The last field of each record, as a class's name or as a number with a decimal point."""
    labels = [row.record[-1].strip() for row in rows]
    _refuse_non_labels(rows, labels)
    if any("," in label for label in labels):
        numbers = read_numbers(labels, lambda at: rows[at].where)
        labels = labels if np.isnan(numbers).any() else list(map(str, numbers))
    return labels if are_scores(labels) else one_spelling(labels)


def _refuse_non_labels(rows: Sequence[Located], labels: list[str]) -> None:
    counts = Counter(labels)
    words = {label for label in counts if not math.isfinite(number(label.replace(",", ".")))}
    missing = words if len(words) < len(counts) and {w.lower() for w in words} <= NO_VALUE else ()
    for at, (row, label) in enumerate(zip(rows, labels, strict=True)):
        is_last = at + 1 == len(rows) or rows[at + 1].table is not row.table
        if is_last and label not in words and _is_total(row, labels[: at + 1]):
            raise UserError(
                f"{row.where}: {row.record[0]!r} looks like a row of totals. Remove it."
            )
        if label in missing:
            raise UserError(
                f"{row.where}: the label is {label!r}, where the others are numbers. "
                "Give it one, or remove the row."
            )
        if _lists_several(label, counts, row):
            raise UserError(
                f"{row.where}: {label!r} looks like several labels. A text may have several, "
                "written as in 1|2 or [1, 2]. If it is a number, write it with a decimal point."
            )


def _is_total(row: Located, labels: list[str]) -> bool:
    """Whether a sheet's last row is a total, by its name and its number."""
    if row.table.has_objects or not TOTAL.fullmatch(row.record[0]):
        return False
    *others, last = map(number, labels)
    return last not in others or last == sum(others)


def _lists_several(label: str, counts: Counter[str], row: Located) -> bool:
    if len(parts := split_labels(label)) < 2:
        return False
    if not all(map(str.isdecimal, parts)):
        return label.startswith("[") or all(part in counts for part in parts)
    # Where semicolons part the cells, or the column holds scores, a comma is a decimal mark.
    titles = set(map(key, row.table.header or []))
    is_decimal = row.table.delimiter == ";" or bool(titles & SCORE_NAMES)
    return not (is_decimal and re.fullmatch(r"\d+,\d+", label))
