"""What each user chose, in order: from rows of user, item and time, or one history a line."""

import itertools
import logging
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import contents, dates, sources, tables
from transformer_jax.data.formats.columns import EVENTS, has_names, parse_columns
from transformer_jax.data.formats.records import RecordReader
from transformer_jax.data.formats.tables import Table
from transformer_jax.data.io import splits
from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError, redact

log = logging.getLogger(__name__)

LINE_FORMS = ("items", "user,items")


class History(NamedTuple):
    items: tuple[str, ...]
    where: str


def split_items(line: str) -> list[str]:
    """Splits at tabs if there are any, so that names may have spaces, else at commas and spaces."""
    return [
        item.strip() for item in re.split("\t" if "\t" in line else r"[,\s]", line) if item.strip()
    ]


def read_histories(spec: str, config: DataConfig) -> list[History]:
    found, name = splits.data_files(spec, config), redact(spec)
    if config.columns not in LINE_FORMS and (config.columns or _has_events(found[0], config)):
        reader = RecordReader(EVENTS, parse_columns(config.columns, EVENTS))
        opened = (_event_table(file, config.encoding, reader) for file in found)
        return _from_events(name, sources.locate(spec, opened, reader))
    histories = [
        History(tuple(items), f"{file.name}, line {number}")
        for file in found
        for number, line in enumerate(file.table_lines(config.encoding), 1)
        if (items := split_items(line))
    ]
    sources.report_size(spec, len(histories), 0)
    has_users = config.columns == "user,items" if config.columns else _has_users(name, histories)
    histories = [history._replace(items=history.items[has_users:]) for history in histories]
    form, example = LINE_FORMS[has_users], list(histories[0].items[:8])
    log.info("%s: one history a line, as data.columns=%s. For example: %s", name, form, example)
    return histories


def _has_users(name: str, histories: list[History]) -> bool:
    """Whether each line begins with its user."""
    firsts = [history.items[0] for history in histories]
    are_distinct = len(set(firsts)) == len(firsts)
    are_items = not set(firsts).isdisjoint(
        item for history in histories for item in history.items[1:]
    )
    if are_distinct and (not are_items or contents.content_of(firsts) is contents.Content.COUNTER):
        return True
    if are_items and not are_distinct:
        return False
    raise UserError(
        f"It is not clear whether each line of {name} begins with its user, as in "
        f"{list(histories[0].items[:8])}. If so, add data.columns=user,items and if not, "
        "data.columns=items"
    )


def _cells(line: str) -> list[str]:
    """Splits a line into cells. MovieLens separates them with `::`."""
    if "\t" in line:
        return line.rstrip("\n").split("\t")
    return line.strip().split("::") if "::" in line else split_items(line)


def _has_events(file: File, config: DataConfig) -> bool:
    """Whether each row is one event: by the format, a header, or a column of times or ratings."""
    if file.suffix in tables.TABLE_SUFFIXES:
        return True
    lines = filter(str.strip, file.table_lines(config.encoding))
    rows = [_cells(line) for line in itertools.islice(lines, tables.SAMPLE_ROWS)]
    if any(has_names(row, EVENTS) for row in rows[:20]):
        return True
    if len(set(map(len, rows))) != 1 or len(rows) < 2 or len(rows[0]) < 3:
        return False
    users, items, *others = zip(*rows[1:], strict=True)
    has_times = any(map(contents.holds_times, others)) and not contents.holds_times(items)
    has_ratings = contents.holds_ratings(others[0]) and not contents.holds_ratings(items)
    return has_times or (has_ratings and len(set(users)) < len(users))


def _event_table(file: File, encoding: str, reader: RecordReader) -> Table:
    if file.suffix in tables.TABLE_SUFFIXES:
        return reader.open(file, encoding)
    rows = enumerate(map(_cells, file.table_lines(encoding)), 1)
    return tables.from_cells(
        file.name, rows, "\t", reader.names, reader.is_header, header_expected=False
    )


def _from_events(name: str, rows: list[sources.Located]) -> list[History]:
    """Sorts events by time, keeping the row order of ties. A repeated row counts once."""
    unique: dict[tuple[str, ...], sources.Located] = {}
    for row in rows:
        unique.setdefault(tuple(map(str.strip, row.record)), row)
    if len(unique) < len(rows):
        log.info("Skipped %s row(s) that repeat an event.", f"{len(rows) - len(unique):,}")
    (users, items, times), rows = zip(*unique, strict=True), list(unique.values())

    def where(row: int) -> str:
        return rows[row].where

    if all(re.fullmatch(r"-?\d+(\.\d*)?", time) for time in times):
        moments = np.array(times, np.longdouble)
    else:
        moments, *other = dates.readings(times, where)
        if other:
            raise dates.ambiguous(where)
    chosen = defaultdict(list)
    for index in moments.argsort(kind="stable"):
        chosen[users[index]].append(items[index])
    return [History(tuple(chosen[user]), f"{name}, user {user!r}") for user in dict.fromkeys(users)]
