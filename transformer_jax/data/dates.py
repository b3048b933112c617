"""Dates as they are spelled, and the calendar that they follow."""

import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from transformer_jax.errors import UserError

Dates = Any
"""A pandas DatetimeIndex."""
Where = Callable[[int], str]
"""Names a row in a message."""
OFFSET = re.compile(r"(?<=\d:\d\d)(Z| ?[+-]\d\d:?\d\d)$")
LONGEST_HOLIDAY = 5


class Calendar(NamedTuple):
    step: Any
    """A pandas offset."""
    season: int
    faults: np.ndarray
    """The rows that do not come one step after the row before."""
    holidays: np.ndarray
    """The rows that follow a few missing days, where there are no weekends either."""


def readings(cells: Sequence[str], where: Where) -> list[Dates]:
    """One reading, or two if the day and the month could be either way round."""
    import pandas as pd

    local = [OFFSET.sub("", cell) for cell in cells]
    # Daily rows keep their local time through summer time. Finer ones need their offsets.
    zoned = local != list(cells) and len({cell[-8:] for cell in local}) > 1
    cells = cells if zoned else local
    long = re.sub(r"^(\d\d?[./-]\d\d?[./-])(\d\d)\b", r"\g<1>20\2", cells[0])
    with warnings.catch_warnings(action="ignore"):
        guess = pd.tseries.api.guess_datetime_format
        forms = {
            guess(long, dayfirst=first and not long[:4].isdecimal()) for first in (False, True)
        }
    year = "%Y" if long == cells[0] else "%y"
    found = [
        pd.to_datetime(cells, format=form.replace("%Y", year), errors="coerce", utc=zoned)
        for form in sorted(filter(None, forms))
    ]
    if whole := [dates for dates in found if not dates.hasnans]:
        return whole[:1] if whole[0].equals(whole[-1]) else whole
    row = max((int(dates.isna().argmax()) for dates in found), default=0)
    raise UserError(f"{where(row)}: {cells[row]!r} is not a date, or not in the first row's form.")


def instants(dates: Dates) -> np.ndarray:
    """As NumPy's dates, which have no time zone."""
    return np.asarray(dates.tz_localize(None))


def ambiguous(where: Where) -> UserError:
    return UserError(
        f"{where(0)}: day and month could be either way round. Write dates as 2024-01-31."
    )


def calendar_of(dates: Dates) -> Calendar:
    import pandas as pd

    day, steps = np.timedelta64(1, "D"), np.diff(instants(dates))
    usual, holidays = np.sort(np.abs(steps))[(len(steps) - 1) // 2], np.zeros(len(steps), bool)
    if usual >= 28 * day and not (steps == 28 * day).all():
        months = round(usual / day / 30.44)
        step = (
            pd.offsets.MonthEnd(months)
            if dates.is_month_end.all()
            else pd.DateOffset(months=months)
        )
        season, right = 12 // months, np.diff(dates.year * 12 + dates.month) == months
    elif usual == day and (dates.day_of_week < 5).all():
        days = instants(dates).astype("datetime64[D]")
        apart = np.busday_count(days[:-1], days[1:])
        step, season, right = pd.offsets.BDay(), 5, (apart > 0) & (apart <= LONGEST_HOLIDAY + 1)
        holidays = right & (apart > 1)
    else:
        step, right = pd.Timedelta(usual), (steps == usual) & (steps > 0 * day)
        season = {1: 7, 7: 52}.get(usual / day) or (round(day / usual) if usual else 1)
    return Calendar(step, max(season, 1), np.flatnonzero(~right) + 1, np.flatnonzero(holidays) + 1)
