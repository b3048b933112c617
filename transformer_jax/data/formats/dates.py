"""Parses dates, and infers the regular step between them."""

import datetime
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
OFFSET = re.compile(r"(?:(?<=\d:\d\d)|(?<=\.\d{3})|(?<=\.\d{6}))(Z| ?[+-]\d\d:?\d\d)$")
SHORT_YEAR = re.compile(r"^(\d\d?[./-]\d\d?[./-]|\d\d?[ -][A-Za-z]{3,9}[ -])(\d\d)\b")
YEARS_AHEAD = 10
"""A year of two digits is the latest one that is at most this far in the future."""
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
    """Parses the cells. There are two results if day and month could be either way round."""
    import pandas as pd

    cells, original = _in_full(cells), cells
    local = [OFFSET.sub("", cell) for cell in cells]
    # Daily rows keep their local time through summer time. Finer ones need their offsets.
    zoned = local != cells and len({cell.partition(".")[0][-8:] for cell in local}) > 1
    cells = cells if zoned else local
    if all(re.match(r"\d{4}-\d\d-\d\d", cell) for cell in cells):
        forms = {"ISO8601"}  # which may leave out the seconds, or the time at midnight
    else:
        with warnings.catch_warnings(action="ignore"):
            guess, is_year_first = pd.tseries.api.guess_datetime_format, cells[0][:4].isdecimal()
            forms = {guess(cells[0], dayfirst=x and not is_year_first) for x in (False, True)}
    found = [
        pd.to_datetime(cells, format=form, errors="coerce", utc=zoned)
        for form in sorted(filter(None, forms))
    ]
    if whole := [dates for dates in found if not dates.hasnans]:
        return whole[:1] if whole[0].equals(whole[-1]) else whole
    row = max((int(dates.isna().argmax()) for dates in found), default=0)
    raise UserError(
        f"{where(row)}: {original[row]!r} is not a date, or not in the first row's form."
    )


def _in_full(cells: Sequence[str]) -> list[str]:
    """Spells out the forms that pandas does not guess, such as `2024-Q2` and `15/06/61`."""
    for pattern, spell in _SHORT_FORMS:
        if re.fullmatch(pattern, cells[0]):
            matches = ((cell, re.fullmatch(pattern, cell)) for cell in cells)
            return [spell(match) if match else cell for cell, match in matches]
    return [SHORT_YEAR.sub(lambda match: f"{match[1]}{_year(match[2])}", cell) for cell in cells]


def _year(digits: str) -> int:
    latest = datetime.date.today().year + YEARS_AHEAD
    return int(digits) if len(digits) == 4 else latest - (latest - int(digits)) % 100


def _quarter(match: re.Match[str]) -> str:
    return f"{_year(match['year'])}-{3 * int(match['quarter']) - 2:02}-01"


def _month(match: re.Match[str]) -> str:
    return f"{match['year']}-{int(match['month']):02}-01"


def _week(match: re.Match[str]) -> str:
    first = datetime.date.fromisocalendar(int(match[1]), 1, 1)
    return str(first + datetime.timedelta(weeks=int(match[2]) - 1))


_SHORT_FORMS: list[tuple[str, Callable[[re.Match[str]], str]]] = [
    (r"(?P<year>\d{4})[ :/-]?[Qq](?P<quarter>[1-4])", _quarter),
    (r"[Qq](?P<quarter>[1-4])[ /'-]{0,2}(?P<year>\d{4}|\d\d)", _quarter),
    (r"(?P<year>(1[89]|2[01])\d\d)[M/.-]?(?P<month>0[1-9]|1[0-2])", _month),
    (r"(?P<month>\d\d?)[/.-](?P<year>\d{4})", _month),
    (r"([A-Za-z]{3})[a-z]*[ '-]{1,2}(\d{4}|\d\d)", lambda m: f"1 {m[1]} {_year(m[2])}"),
    (r"([12]\d{3})-?W(\d\d)", _week),
    (r"(\d{9,10})(\.0+)?", lambda m: f"{np.datetime64(int(m[1]), 's')}Z"),
    (r"(\d{13}|9\d{11})(\.0+)?", lambda m: f"{np.datetime64(int(m[1]), 'ms')}Z"),
]
"""Quarters, months, weeks and Unix time, each with a function that spells its first moment."""


def zone_of(cell: str) -> datetime.tzinfo | None:
    """The offset from UTC that a date states."""
    offset = OFFSET.search(cell)
    return datetime.datetime.strptime(offset[1].strip(), "%z").tzinfo if offset else None


def in_zone(dates: Dates, zone: datetime.tzinfo | None) -> Dates:
    """Expresses dates from `readings`, which are in UTC or local time, in `zone`."""
    if zone is None:
        return dates
    return dates.tz_convert(zone) if dates.tz else dates.tz_localize(zone)


def instants(dates: Dates) -> np.ndarray:
    """Converts to NumPy's dates, which have no time zone."""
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
