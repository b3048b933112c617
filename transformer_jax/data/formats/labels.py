"""Reads a split's labels, merges their spellings, and refuses cells that are not labels."""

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
                f"{row.where}: {label!r} looks like several labels, and each example needs one. "
                "If it is a number, write it with a decimal point."
            )


def _is_total(row: Located, labels: list[str]) -> bool:
    """Whether a sheet's last row is a total, by its name and its number."""
    if row.table.has_objects or not TOTAL.fullmatch(row.record[0]):
        return False
    *others, last = map(number, labels)
    return last not in others or last == sum(others)


def _lists_several(label: str, counts: Counter[str], row: Located) -> bool:
    parts = [part.strip(" '\"") for part in re.split("[,;|]", label.strip("[]"))]
    if len(parts) == 1:
        return False
    if not all(map(str.isdecimal, parts)):
        return label.startswith("[") or all(part in counts for part in parts)
    # Where semicolons part the cells, or the column holds scores, a comma is a decimal mark.
    titles = set(map(key, row.table.header or []))
    is_decimal = row.table.delimiter == ";" or bool(titles & SCORE_NAMES)
    return not (is_decimal and re.fullmatch(r"\d+,\d+", label))
