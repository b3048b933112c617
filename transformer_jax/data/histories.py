"""What each user chose, in order: from rows of user, item and time, or one history a line."""

import logging
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from transformer_jax.data import dates, files, sources
from transformer_jax.data.columns import known_columns
from transformer_jax.data.config import DataConfig

log = logging.getLogger(__name__)

EVENTS = ("user", "item", "time")
LINE_FORMS = ("items", "user,items")


class History(NamedTuple):
    items: tuple[str, ...]
    where: str


def split_items(line: str) -> list[str]:
    """At tabs if there are any, so that a name may have spaces. Otherwise at commas and spaces."""
    return [
        item.strip() for item in re.split("\t" if "\t" in line else r"[,\s]", line) if item.strip()
    ]


def read_histories(spec: str, config: DataConfig) -> list[History]:
    found = files.find_all(spec)
    is_table = found[0].suffix in sources.TABLE_NAMES or known_columns(
        sources.first_row(spec, config, EVENTS), EVENTS
    )
    if config.columns not in LINE_FORMS and (config.columns or is_table):
        return _from_events(spec, config)
    histories = [
        History(tuple(split_items(line)), f"{file.name}, line {number}")
        for file in found
        for number, line in enumerate(file.table_lines(config.encoding), 1)
        if split_items(line)
    ]
    sources.report_size(spec, len(histories), 0)
    if config.columns is None and len({own.items[0] for own in histories}) == len(histories):
        log.info("Each line starts differently, so with its user. If not, set data.columns=items.")
    elif config.columns != "user,items":
        return histories
    return [own._replace(items=own.items[1:]) for own in histories]


def _from_events(spec: str, config: DataConfig) -> list[History]:
    """Events of the same time keep the order of their rows."""
    users, items, times = (
        [cell.strip() for cell in column]
        for column in zip(*sources.read_all(spec, config, EVENTS), strict=True)
    )

    def where(row: int) -> str:
        return f"{spec}, row {row + 1}"

    if all(re.fullmatch(r"-?\d+(\.\d*)?", time) for time in times):
        moments = np.array(times, np.longdouble)
    else:
        moments, *other = dates.readings(times, where)
        if other:
            raise dates.ambiguous(where)
    chosen = defaultdict(list)
    for row in moments.argsort(kind="stable"):
        chosen[users[row]].append(items[row])
    return [History(tuple(chosen[user]), f"{spec}, user {user}") for user in dict.fromkeys(users)]
