"""A table with a column of dates and columns of numbers."""

import dataclasses
import logging
import re
from typing import Any

import numpy as np
from jaxtyping import Float

from transformer_jax.data import dates, files, tables
from transformer_jax.data.columns import indices_of, key
from transformer_jax.data.config import DataConfig
from transformer_jax.data.numbers import read_numbers
from transformer_jax.errors import UserError

log = logging.getLogger(__name__)

NUMERIC = re.compile(r"\W*\d")
DATE_NAMES = ("date", "datetime", "timestamp", "time", "ds", "day", "month")


@dataclasses.dataclass(frozen=True)
class Series:
    file: str
    dates: dates.Dates
    names: list[str]
    values: Float[np.ndarray, "steps series"]
    calendar: dates.Calendar

    def next_dates(self, count: int) -> Any:
        return type(self.dates)(
            [self.dates[-1] + self.calendar.step * n for n in range(1, count + 1)]
        )


def read_series(spec: str, config: DataConfig) -> Series:
    """`data.columns` names the dates and then the series. By default, all columns of numbers."""
    file, *others = files.find_all(spec)
    if others:
        raise UserError(
            f"{spec} is {len(others) + 1} files. Give one, with a column for each series."
        )
    asked = [name.strip() for name in config.columns.split(",")] if config.columns else None
    table = tables.open_table(
        file, config.encoding, asked, lambda row: _dates_at(row) is not None, is_csv=True
    )
    header = [title.strip() for title in table.header or []]
    rows = [(line, [cell.strip() for cell in row]) for line, row in table.rows]
    if len(rows) < 3:
        raise UserError(
            f"{file.name} has too few rows. It needs a header, and a row for each date."
        )

    def where(row: int) -> str:
        return f"{file.name}, line {rows[row][0]}"

    columns = [
        [cells[n] if n < len(cells) else "" for _, cells in rows] for n in range(len(header))
    ]
    if asked:
        when, *chosen = indices_of(file.name, header, asked, ("date", "series"))
    else:
        when = _dates_at(header) or 0
        chosen = [n for n, title in enumerate(header) if n != when and title]
    words = [n for n in chosen if not (config.columns or any(map(NUMERIC.match, columns[n])))]
    if words:
        log.warning("Left out column(s) without numbers: %s.", ", ".join(header[n] for n in words))
    if not (chosen := [n for n in chosen if n not in words]):
        raise UserError(
            f"{file.name} has no column of numbers beside its dates. Check data.columns."
        )
    cells = [cell for n in chosen for cell in columns[n]]
    values = read_numbers(cells, lambda at: where(at % len(rows)), table.delimiter == ";")
    values = values.reshape(len(chosen), -1).T
    for row, n in np.argwhere(~np.isfinite(values))[:1]:
        raise UserError(
            f"{where(row)}: {header[chosen[n]]} is {columns[chosen[n]][row]!r}, which is no plain "
            "number. Mend it, or leave that series out with data.columns."
        )
    times, calendar, order = _in_order(columns[when], where)
    return Series(file.name, times, [header[n] for n in chosen], values[order], calendar)


def _dates_at(header: list[str]) -> int | None:
    titles = list(map(key, header))
    return next((titles.index(name) for name in DATE_NAMES if name in titles), None)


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
