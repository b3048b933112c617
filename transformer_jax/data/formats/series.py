"""A table with a column of dates and columns of numbers."""

import dataclasses
import datetime
import logging
import re
from typing import Any

import numpy as np
from jaxtyping import Float

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import dates, tables
from transformer_jax.data.formats.column_names import key
from transformer_jax.data.formats.columns import Column, describe_columns, named_choice
from transformer_jax.data.formats.contents import Content
from transformer_jax.data.formats.numbers import read_numbers
from transformer_jax.data.io import splits
from transformer_jax.errors import UserError, printable

log = logging.getLogger(__name__)

NUMERIC = re.compile(r"\W*\d")
DATE_NAMES = ("date", "datetime", "timestamp", "time", "ds", "day", "month", "quarter", "week")
DATE_PARTS = [("date", "time"), ("year", "month", "day"), ("year", "month")]
"""Columns that make a date together."""


@dataclasses.dataclass(frozen=True)
class Series:
    file: str
    dates: dates.Dates
    names: list[str]
    values: Float[np.ndarray, "steps series"]
    calendar: dates.Calendar
    zone: datetime.tzinfo | None = None
    """The offset from UTC in which the file gives its latest date."""

    @property
    def local_dates(self) -> dates.Dates:
        return dates.in_zone(self.dates, self.zone)

    def next_dates(self, count: int) -> Any:
        last = self.local_dates[-1]
        return type(self.dates)([last + self.calendar.step * n for n in range(1, count + 1)])


def read_series(spec: str, config: DataConfig) -> Series:
    """Reads a table of time series.

    `data.columns` names the date column and then the series. By default, every column of numbers is
    a series.
    """
    file, *others = splits.data_files(spec, config)
    if others:
        raise UserError(
            f"{spec} is {len(others) + 1} files. Give one, with a column for each series."
        )
    requested = [name.strip() for name in config.columns.split(",")] if config.columns else None
    table = tables.open_table(file, config.encoding, requested, _is_header, is_csv=True)
    lines, rows = _rows(table)
    columns = describe_columns(table.header, rows[: tables.SAMPLE_ROWS])

    def where(row: int) -> str:
        return table.where(lines[row])

    def cells_of(index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in rows]

    if requested:
        date_indices, *named = named_choice(file.name, table.header, requested)
        chosen = [index for indices in named for index in indices]
    else:
        date_indices = _date_columns(columns)
        chosen = [
            column.index
            for column in columns
            if not (column.index in date_indices or _is_no_series(column))
            and any(map(NUMERIC.match, cells_of(column.index)))
        ]
    if not chosen:
        raise UserError(
            f"{file.name} has no column of numbers beside its dates. Check data.columns."
        )
    titles = _distinct_titles(columns, max(*date_indices, *chosen) + 1)
    cells = [cell for index in chosen for cell in cells_of(index)]
    values = read_numbers(cells, lambda at: where(at % len(rows)), table.delimiter == ";")
    values = values.reshape(len(chosen), -1).T
    for row, n in np.argwhere(~np.isfinite(values))[:1]:
        raise UserError(
            f"{where(row)}: {printable(titles[chosen[n]])} is {cells_of(chosen[n])[row]!r}, which "
            "is no plain number. Mend it, or leave that series out with data.columns."
        )
    spelled = [_joined(parts) for parts in zip(*map(cells_of, date_indices), strict=True)]
    times, calendar, order = _in_order(spelled, where)
    names = [titles[index] for index in chosen]
    unused = [title for n, title in enumerate(titles) if n not in (*date_indices, *chosen)]
    log.info(
        "%s: dates from %s, series from %s%s. %s rows used, from %s to %s.",
        *(file.name, [titles[index] for index in date_indices], names),
        f"; not used: {unused}" if unused else "",
        *(f"{len(rows):,}", times[0], times[-1]),
    )
    zone = dates.zone_of(spelled[order[-1]])
    return Series(file.name, times, names, values[order], calendar, zone)


def _rows(table: tables.Table) -> tuple[list[int], list[list[str]]]:
    """Each row's number, and its cells as text."""
    lines, rows = [], []
    for line, cells in table.rows:
        if not table.has_objects:
            tables.check_width(table, line, cells, len(table.header or table.sample[0]))
        lines.append(line)
        rows.append(["" if cell is None else str(cell).strip() for cell in cells])
    if len(rows) < 3:
        raise UserError(f"{table.name} has too few rows. It needs a row for each date.")
    return lines, rows


def _is_header(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(key(cell) in DATE_NAMES for cell in cells)


def _date_columns(columns: list[Column]) -> list[int]:
    """The column with the dates, or the columns with their parts."""
    by_name = {column.key: column for column in reversed(columns)}
    named = [by_name[name] for name in DATE_NAMES if name in by_name]
    for parts in DATE_PARTS:
        matches = [by_name[part] for part in parts if part in by_name]
        if len(matches) == len(parts) and all(len(str(c.values[0])) <= 11 for c in matches):
            is_clock = ":" in str(matches[-1].values[0])
            if is_clock if parts[0] == "date" else all(len(str(c.values[0])) <= 4 for c in named):
                return [column.index for column in matches]
    dated = [column for column in columns if column.content is Content.DATE]
    unnamed = [c for c in columns if not (c.is_id and c.content is Content.COUNTER)] or columns
    likeliest = [c for c in named if c.content is Content.DATE] or dated or named or unnamed
    return [likeliest[0].index]


def _is_no_series(column: Column) -> bool:
    """Whether a column holds row numbers or parts of dates. A price index does not."""
    name = column.key
    is_id = column.is_id and (column.content is Content.COUNTER or not name.endswith("index"))
    is_date = name in ("year", "quarter", "month", "week", "day", "weekday", "hour", "timestamp")
    return is_id or is_date or column.content is Content.DATE or ":" in str(column.values[0])


def _joined(parts: tuple[str, ...]) -> str:
    """Joins the cells that make one date: a date and a time, or a year, month and day."""
    if len(parts) > 1 and parts[0].isdecimal() and len(parts[0]) == 4:
        return "-".join(part.zfill(2) for part in parts)
    return " ".join(parts)


def _distinct_titles(columns: list[Column], least: int) -> list[str]:
    """The column names, with repeats numbered, since each series is scaled by name."""
    titles: list[str] = []
    for index in range(max(len(columns), least)):
        original = (columns[index].title or "").strip() if index < len(columns) else ""
        title, count = original or f"column {index}", 1
        while title in titles:
            title = f"{original} ({(count := count + 1)})"
        titles.append(title)
    return titles


def _in_order(
    cells: list[str], where: dates.Where
) -> tuple[dates.Dates, dates.Calendar, np.ndarray]:
    """The dates from the oldest on, their calendar, and the row that each is from."""
    options = []
    for reading in dates.readings(cells, where):
        order = np.arange(len(cells))[:: -1 if reading[0] > reading[-1] else 1]
        options.append((reading[order], dates.calendar_of(reading[order]), order))
    if len(options) > 1 and not any(len(calendar.faults) for _, calendar, _ in options):
        raise dates.ambiguous(where)
    times, calendar, order = min(options, key=lambda option: len(option[1].faults))
    if len(calendar.faults):
        backwards = [at for at in calendar.faults if times[at] <= times[at - 1]]
        at = backwards[0] if backwards else calendar.faults[0]
        fault = "is out of order, or comes twice" if backwards else "leaves a gap or an uneven step"
        raise UserError(
            f"{where(order[at])}: {cells[order[at]]} {fault} beside {cells[order[at - 1]]}. "
            "A series needs one row for each step, in order."
        )
    if order[0]:
        log.warning("%s: the newest date comes first, so the rows are read from the end.", where(0))
    if len(calendar.holidays):
        message = "%s: weekdays are missing here and in %d more place(s). They count as holidays."
        log.warning(message, where(order[calendar.holidays[0]]), len(calendar.holidays) - 1)
    return times, calendar, order
