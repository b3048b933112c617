"""Finds a table's header row, which may be missing or stand below a title."""

from collections import Counter
from collections.abc import Callable, Sequence

from transformer_jax.data.formats.column_names import is_usual_name, key, looks_like_name
from transformer_jax.data.formats.contents import is_date, is_number
from transformer_jax.errors import UserError

TOP = 20
"""The rows in which a header is looked for."""
Row = tuple[int, list[str]]
"""A line number and its cells."""


def find_header(
    name: str,
    rows: Sequence[Row],
    columns: Sequence[str] | None,
    is_header: Callable[[list[str]], bool],
    *,
    expected: bool,
) -> int | None:
    """The header's index among the first rows that are not empty, or None if there is none.

    `columns` is what the user named, `is_header` recognises a header by its names, and `expected`
    says that files of this format usually have a header.
    """
    cells = [[cell[:200].strip() for cell in row] for _, row in rows]
    if not cells:
        return None
    if names := [column for column in columns or [] if not column.isdecimal()]:
        named = (index for index, row in enumerate(cells[:TOP]) if _has_names(row, names))
        return next(named, _first_full_row(cells))

    filled = [sum(map(bool, row)) for row in cells[:TOP]]
    recognised = [index for index, row in enumerate(cells[:TOP]) if is_header(row)]
    usual = [index for index in range(len(filled)) if _has_usual_names(cells[index : index + 2])]
    for index in recognised[:1] + usual[:1]:
        is_apart = index > 0 and rows[index][0] > rows[index - 1][0] + 1
        if index == 0 or max(filled[:index]) < filled[index] or (is_apart and index <= 3):
            return index  # A title has fewer cells than its table, or an empty line below it.
        if index in recognised and not columns and filled[index] > 1:
            raise UserError(
                f"{name}, line {rows[index][0]}: this looks like the header, but there are full "
                "rows above it. Remove those, or choose the columns with data.columns."
            )

    index = _first_full_row(cells)
    first, below = cells[index], [row for row in cells[index + 1 :] if row != cells[index]]
    all_names = all(map(looks_like_name, first))
    if first[-2:] == [str(n) for n in range(len(first) - (not first[0]))][-2:] and expected:
        return index  # pandas numbers the columns that have no names.
    if (expected or all_names) and _differs_in_kind(first, below):
        return index
    if expected and all_names and not _recurs(first, below):
        return index
    if all_names and not columns and _stands_out(first, below):
        raise UserError(
            f"{name}, line {rows[index][0]}: {first} could be a header or an example. Say which "
            f"with data.columns: names, as in {','.join(first)!r}, or if it is an example, "
            f"numbers, as in {','.join(map(str, range(len(first))))}."
        )
    return None


def _has_names(row: list[str], names: Sequence[str]) -> bool:
    titles = set(map(key, row))
    return all(
        key(name) in titles or all(key(part) in titles for part in name.split("+"))
        for name in names
    )


def _first_full_row(cells: list[list[str]]) -> int:
    """The first row below any title, which has one cell where the table has several."""
    # The header of pandas' index is empty.
    filled = [sum(map(bool, row)) + (len(row) == 2 and not row[0]) for row in cells[:TOP]]
    is_wide = 2 * sum(count > 1 for count in filled) >= len(filled) or filled[-1] > 1
    return next(index for index, count in enumerate(filled) if count > 1) if is_wide else 0


def _has_usual_names(rows: list[list[str]]) -> bool:
    """Whether all cells of the first row are common column names, unlike the second's."""
    usual = [sum(map(bool, row)) > 1 and all(map(is_usual_name, filter(None, row))) for row in rows]
    return usual[0] and not any(usual[1:])


def _columns(first: list[str], below: list[list[str]]) -> list[tuple[str, list[str]]]:
    return [
        (title, [row[n] for row in below if n < len(row) and row[n]])
        for n, title in enumerate(first)
    ]


def _differs_in_kind(first: list[str], below: list[list[str]]) -> bool:
    """Whether the first row has a word above a column of numbers, dates or recurring labels."""
    for title, values in _columns(first, below):
        if len(values) < 2 or is_number(title) or is_date(title):
            continue
        if all(is_number(value) or is_date(value) for value in values):
            return True
        counts = Counter(map(str.casefold, values))
        if title and title.casefold() not in counts and min(counts.values()) >= 5:
            return True
    return False


def _recurs(first: list[str], below: list[list[str]]) -> bool:
    return any(title in values for title, values in _columns(first, below))


def _stands_out(first: list[str], below: list[list[str]]) -> bool:
    """Whether the first row has single words, where all the others have a sentence."""
    is_words = len(first) > 1 and all(len(title.split()) == 1 for title in first)
    return (
        is_words
        and len(below) > 2
        and not _recurs(first, below)
        and not any(all(map(looks_like_name, row)) for row in below)
    )
