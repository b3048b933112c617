"""What a column holds, judged by a sample of its values."""

import enum
import itertools
import re
from collections.abc import Sequence
from typing import Any

NUMBER = re.compile(r"[-+−]?[\d.,' \xa0\u202f]*\d([eE][-+]?\d+)?")
DATE = re.compile(r"\d{1,4}[-./]\d\d?[-./]\d{1,4}([T ,].{0,30})?")
REFERENCE = re.compile(r"(https?://|www\.)\S+|(CC[- ]BY|CC0|©|Attribution:).*")
PROSE = re.compile(r"[^\W\d]\W? +[^\W\d]|[^\W\d][.!?。！？]$")
CODE = re.compile(r"(?=.*\d)[\w:./#<>-]+", re.ASCII)
UNIX_TIME = re.compile(r"\d{9,10}(\.\d+)?|\d{12,13}")


class Content(enum.Enum):
    EMPTY = "nothing"
    COUNTER = "row numbers"
    NUMBER = "numbers"
    DATE = "dates"
    CODE = "ids"
    REFERENCE = "addresses or credits"
    NESTED = "lists or objects"
    LABEL = "labels"
    TEXT = "text"


def is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell))


def is_date(cell: str) -> bool:
    return bool(DATE.fullmatch(cell))


def short_texts(values: Sequence[Any]) -> list[str]:
    """The beginnings of the values that are not empty."""
    texts = (
        value.decode(errors="replace") if isinstance(value, bytes) else value for value in values
    )
    return [short for text in texts if text is not None and (short := str(text)[:200].strip())]


def content_of(values: Sequence[Any]) -> Content:
    if any(isinstance(value, list | dict) for value in values):
        return Content.NESTED
    if not (texts := short_texts(values)):
        return Content.EMPTY
    distinct = len(set(texts))
    if all(map(is_date, texts)):
        return Content.DATE
    if all(map(is_number, texts)):
        return Content.COUNTER if _counts_up(texts) else Content.NUMBER
    if all(map(REFERENCE.fullmatch, texts)):
        return Content.REFERENCE
    if distinct == len(texts) and all(map(CODE.fullmatch, texts)):
        return Content.CODE
    is_short = all(len(text.split()) <= 3 and text[-1] not in ".!?。" for text in texts)
    return Content.LABEL if is_short and 2 * distinct <= len(texts) else Content.TEXT


def holds_times(values: Sequence[Any]) -> bool:
    """Whether the values are all dates, or all seconds or milliseconds since 1970."""
    texts = short_texts(values)
    return bool(texts) and all(is_date(text) or UNIX_TIME.fullmatch(text) for text in texts)


def holds_ratings(values: Sequence[Any]) -> bool:
    """Whether the values are all numbers from 0 to 10."""
    return all(re.fullmatch(r"(\d|10)([.,]\d+)?", text) for text in short_texts(values))


def holds_prose(values: Sequence[Any]) -> bool:
    """Whether most values have several words, or end as a sentence does."""
    texts = short_texts(values)
    return 2 * sum(bool(PROSE.search(text)) for text in texts) > len(texts)


def _counts_up(texts: list[str]) -> bool:
    if len(texts) < 3 or not all(map(str.isdecimal, texts)):
        return False
    return all(int(b) == int(a) + 1 for a, b in itertools.pairwise(texts))
