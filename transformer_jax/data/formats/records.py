"""Turns the rows of a table into records: tuples of text whose fields have names."""

import collections
import functools
import json
import logging
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

from transformer_jax.data.formats import columns, tables
from transformer_jax.data.formats.column_names import key
from transformer_jax.data.formats.columns import Choice, Fields
from transformer_jax.data.formats.conversations import canonical_json
from transformer_jax.data.formats.preferences import canonical_preference
from transformer_jax.data.formats.tables import MISSING, Record, Table
from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError

log = logging.getLogger(__name__)

JOINER = "\n\n"
"""The separator between the texts of columns that fill the same field."""


@functools.cache
def record_maker(fields: Fields) -> Callable[[Any], Record]:
    """Returns a function that makes a named tuple with these fields from a list of texts.

    The tuple prints and pickles as a plain one, since a run's fingerprints are digests of that.
    """
    named = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
    plain = {"__repr__": tuple.__repr__, "__reduce__": lambda self: (tuple, (tuple(self),))}
    return functools.partial(tuple.__new__, type("Record", (named,), {"__slots__": (), **plain}))


class RecordReader:
    """Reads the tables of one split, and reports each different choice of columns once."""

    def __init__(
        self,
        fields: Fields,
        names: list[str] | None,
        usual_titles: Callable[[], list[list[str]]] = list,
        any_order: bool = False,
    ) -> None:
        """`names` is `data.columns`. `usual_titles` gives the first files' chosen titles.

        With `any_order`, the roles of a conversation need not alternate.
        """
        self.fields, self.names, self._any_order = fields, names, any_order
        self._usual_titles = functools.cache(usual_titles)
        self._reported: set[str] = set()

    def is_header(self, cells: list[str]) -> bool:
        return columns.has_names(cells, self.fields)

    def open(self, file: File, encoding: str) -> Table:
        return tables.open_table(file, encoding, self.names, self.is_header)

    def choose(self, table: Table, sample: list[list[Any]]) -> Choice:
        if self.names:
            return columns.named_choice(table.name, table.header, self.names)
        described = columns.describe_columns(table.header, sample)
        choice = columns.choose(table.name, described, self.fields)
        if not table.header or self.is_header(table.header) or len(self.fields) == 1:
            return choice
        # Names such as `en` and `de` do not say which is the source, so the first file decides.
        titles = titles_of(table, choice)
        usual = next((x for x in self._usual_titles() if set(x) & set(titles)), [])
        if sorted(titles) == sorted(usual):
            return [choice[titles.index(title)] for title in usual]
        if any(title in usual and usual.index(title) != n for n, title in enumerate(titles)):
            raise UserError(
                f"{table.name} has the columns {titles}, where the first file of the data has "
                f"{usual}. Give them the same order, or choose by number with data.columns."
            )
        return choice

    def read(self, table: Table) -> Iterator[tuple[int, Record]]:
        """Yields each row's number and its record."""
        if not table.sample:
            return
        header, make = table.header, record_maker(self.fields)
        width = len(header) if header else max(map(len, table.sample))
        if not (header or self.names) and width < len(self.fields):
            raise _too_few_cells(table, *next(table.rows), len(self.fields))
        choice = self.choose(table, table.sample)
        pick, needed = self._picker(table, choice), max(map(max, choice)) + 1
        is_first = True
        for number, cells in table.rows:
            if len(cells) == width >= needed:
                pass
            elif not table.has_objects:
                if header or not self.names:
                    tables.check_width(table, number, cells, width)
                if len(cells) < needed and table.delimiter:
                    raise _too_few_cells(table, number, cells, needed)
                cells = cells + [""] * (needed - len(cells))
            elif len(cells) > width:  # This object has a new key, which may be a part of a field.
                choice = self.choose(table, [*table.sample, cells])
                pick, width = self._picker(table, choice), len(cells)
            else:
                cells = cells + [MISSING] * (width - len(cells))
            if cells == header and not table.has_objects:  # Concatenated files repeat the header.
                continue
            try:
                record = make(pick(cells))
            except _BadCell as error:
                raise UserError(f"{table.where(number)}{error}") from None
            if is_first:
                self._report(table, choice, record)
                is_first = False
            yield number, record

    def _picker(self, table: Table, choice: Choice) -> Callable[[list[Any]], Any]:
        """A function from a row's cells to the texts of its record."""
        titles = table.header or []
        system = [n for n, title in enumerate(titles) if key(title) == "system"]
        if self.fields == columns.CONVERSATIONS:
            return functools.partial(_conversation, titles, choice[0][0], system, self._any_order)
        if self.fields == columns.PREFERENCES:
            return functools.partial(_preference, titles, choice, system)
        if table.has_objects and self.fields in (columns.LABELLED, columns.LABELLED_PAIRS):
            return functools.partial(_labelled, titles, choice)
        if (
            not table.has_objects
            and len(choice) > 1
            and all(len(indices) == 1 for indices in choice)
        ):
            return operator.itemgetter(*(indices[0] for indices in choice))
        return lambda cells: [_field(cells, indices, titles) for indices in choice]

    def _report(self, table: Table, choice: Choice, example: Record) -> None:
        width = len(table.header or table.sample[0])
        names = [repr(title) for title in table.header] if table.header else None

        def name(index: int) -> str:
            return names[index] if names else f"column {index}"

        parts = zip(self.fields, choice, strict=True)
        used = ", ".join(
            f"{field} from {' + '.join(map(name, indices))}" for field, indices in parts
        )
        unused = [name(n) for n in range(width) if not any(n in indices for indices in choice)]
        summary = f"{used}; not used: {', '.join(unused)}" if unused else used
        if summary not in self._reported:
            self._reported.add(summary)
            shown = " -> ".join(repr(text[:70] + "..." * (len(text) > 70)) for text in example)
            log.info("%s: %s. For example: %s", table.name, summary, shown)


def titles_of(table: Table, choice: Choice) -> list[str]:
    return [key(table.header[indices[0]]) for indices in choice] if table.header else []


class _BadCell(Exception):
    """An error in a cell. The reader puts the row's location before its message."""


def _field(cells: list[Any], indices: list[int], titles: list[str]) -> str:
    if len(indices) == 1 and cells[indices[0]] is not MISSING:
        return _text(cells, indices[0], titles)
    if all(cells[index] is MISSING for index in indices):
        raise _BadCell(f": there is no {titles[indices[0]]!r}. Give every row the same keys.")
    return JOINER.join(text for n in indices if (text := _text(cells, n, titles)).strip())


def _text(cells: list[Any], index: int, titles: list[str]) -> str:
    value = cells[index]
    if isinstance(value, str) and value.isascii():
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict):
        raise _BadCell(f": {titles[index]!r} is not text. Name a key that is, with data.columns.")
    try:
        return (value if isinstance(value, bytes) else str(value).encode()).decode()
    except UnicodeError:
        raise _BadCell(f": {titles[index]!r} holds half of a character. Mend that row.") from None


def _labelled(titles: list[str], choice: Choice, cells: list[Any]) -> list[str]:
    """A list of several labels becomes its JSON text."""
    if isinstance(cells[at := choice[-1][0]], list):
        cells = [*cells[:at], json.dumps(cells[at], ensure_ascii=False), *cells[at + 1 :]]
    return [_field(cells, indices, titles) for indices in choice]


def _conversation(
    titles: list[str], index: int, system: list[int], any_order: bool, cells: list[Any]
) -> list[str]:
    if cells[index] is MISSING:
        raise _BadCell(f": there is no {titles[index]!r}. Give every row the same keys.")
    opening = "".join(_text(cells, n, titles) for n in system)
    try:
        text = canonical_json(cells[index], "", opening, any_order)
    except UserError as error:
        raise _BadCell(str(error)) from None
    return [_text([text], 0, titles[index:] or ["messages"])]


def _preference(
    titles: list[str], choice: Choice, system: list[int], cells: list[Any]
) -> list[str]:
    prompt, *answers = (
        cells[at[0]] if isinstance(cells[at[0]], list | dict) else _field(cells, at, titles)
        for at in choice
    )
    opening = "".join(_text(cells, n, titles) for n in system)
    try:
        texts = canonical_preference(prompt, answers, opening)
    except UserError as error:
        raise _BadCell(str(error)) from None
    return [_text(texts, n, list(columns.PREFERENCES)) for n in range(len(texts))]


def _too_few_cells(table: Table, number: int, cells: list[str], needed: int) -> UserError:
    return UserError(
        f"{table.where(number)}: {len(cells)} column(s), where {needed} are needed. Separate the "
        "columns with tabs (or commas, in a .csv file), or give two aligned files as SOURCE,TARGET."
    )
