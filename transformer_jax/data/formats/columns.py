"""Decides which columns of a table fill which fields of a record, and raises if unsure."""

import dataclasses
import shlex
from collections.abc import Sequence
from typing import Any

from transformer_jax.data.formats import contents
from transformer_jax.data.formats.column_names import METADATA, is_id_name, key, match_names
from transformer_jax.data.formats.contents import Content
from transformer_jax.errors import UserError

Fields = tuple[str, ...]
PAIRS = ("source", "target")
DOCUMENTS = ("text",)
CONVERSATIONS = ("messages",)
PREFERENCES = ("prompt", "chosen", "rejected")
LABELLED = ("text", "label")
LABELLED_PAIRS = ("sentence1", "sentence2", "label")
QUESTIONS = ("question", "context", "answer")
EVENTS = ("user", "item", "time")

TEXT_FIELDS = {"text", "source", "target", "sentence1", "sentence2", "question", "context"}
PROMPT_NAMES = {"instruction", "prompt", "question", "query"}
PROMPT_PARTS = ("input", "context")
"""Columns that are appended to a prompt, as in the Alpaca and Dolly data sets."""
SPARE_COLUMNS = {
    DOCUMENTS: {"title", "headline", "source", "path", "filepath"},
    CONVERSATIONS: {"system", "prompt", "source"},
    PAIRS: {"chosen", "rejected"},
    PREFERENCES: {"system", "output", "response", "answer", "source"},
    QUESTIONS: {"title"},
    ("file", "text"): {"normalizedtext"},
}
"""For each kind of record, text columns of published data sets that are safe to ignore."""
WITHOUT_TEXT = (EVENTS, ("sequence", "labels"), ("sequence", "labels", "mask"))
"""Kinds of record for which any further column is safe to ignore."""

Choice = list[list[int]]
"""For each field, the columns that fill it. The texts of several are joined."""


@dataclasses.dataclass(frozen=True)
class Column:
    index: int
    title: str | None
    values: list[Any]
    """The cells of the first rows."""
    content: Content

    @property
    def name(self) -> str:
        """The name or number that selects this column in `data.columns`."""
        title = (self.title or "").strip()
        is_plain = title.isprintable() and "," not in title and not title.isdecimal()
        return title if title and is_plain else str(self.index)

    @property
    def key(self) -> str:
        return key(self.title or "")

    @property
    def is_id(self) -> bool:
        is_unnamed = self.title is not None and not self.title.strip()
        is_index = is_unnamed and self.content in (Content.COUNTER, Content.NUMBER)
        return is_index or is_id_name(self.title or "")

    @property
    def is_metadata(self) -> bool:
        return self.is_id or self.key in METADATA


def describe_columns(header: list[str] | None, sample: Sequence[Sequence[Any]]) -> list[Column]:
    width = len(header) if header is not None else max(map(len, sample), default=0)
    values = [[row[n] if n < len(row) else None for row in sample] for n in range(width)]
    return [
        Column(n, header[n] if header else None, cells, contents.content_of(cells))
        for n, cells in enumerate(values)
    ]


def parse_columns(setting: str | None, fields: Sequence[str]) -> list[str] | None:
    if setting is None:
        return None
    columns = [column.strip() for column in setting.split(",")]
    if len(columns) != len(fields):
        raise UserError(
            f"data.columns={setting} names {len(columns)} column(s), and this task needs "
            f"{len(fields)}: {' and '.join(fields)}."
        )
    return columns


def named_choice(name: str, header: list[str] | None, names: Sequence[str]) -> Choice:
    """Resolves the entries of `data.columns`: names or numbers, or several joined by `+`."""
    titles = [key(title) for title in header or []]

    def index(column: str) -> int:
        if column.strip().isdecimal() and (header is None or int(column) < len(header)):
            return int(column)
        if key(column) not in titles:
            raise UserError(
                f"{name} has no column {column!r}: its header is {header}. Check data.columns."
            )
        return titles.index(key(column))

    return [
        [index(x) for x in ([entry] if key(entry) in titles else entry.split("+"))]
        for entry in names
    ]


def has_names(header: list[str], fields: Fields) -> bool:
    """Whether a header's names alone say where each field is."""
    return None not in match_names(header, fields)


def choose(name: str, columns: list[Column], fields: Fields) -> Choice:
    """Chooses the columns for each field, by their names or else by their values."""
    header = [column.title or "" for column in columns]
    named = match_names(header, fields)
    if fields == PREFERENCES and named[0] is None and named[1] is not None:
        # Without a prompt, each answer must be a whole conversation.
        named[0] = named[1] if columns[named[1]].content is Content.NESTED else None
    choice = _complete(named, columns, fields)
    if fields in (PAIRS, PREFERENCES) and choice[0] and key(header[choice[0][0]]) in PROMPT_NAMES:
        parts = (n for part in PROMPT_PARTS for n, x in enumerate(header) if key(x) == part)
        choice[0] += [index for index in parts if index not in choice[1]]
    unused = _unused_text(columns, choice, fields)
    if doubt := _doubt(columns, fields, named, choice, unused):
        raise _unclear(name, columns, fields, doubt, choice, unused)
    return choice


def _complete(named: list[int | None], columns: list[Column], fields: Fields) -> Choice:
    """Fills each field that no name matched with the first free column that could hold it."""
    taken = list(named)
    for position, field in enumerate(fields):
        if taken[position] is None:
            free = [column for column in columns if column.index not in taken]
            if fields != PAIRS or len(columns) > 2:  # Of two columns, the first is the source.
                free = _candidates(free, field)
            taken[position] = free[0].index if free else None
    return [[] if index is None else [index] for index in taken]


def _candidates(free: list[Column], field: str) -> list[Column]:
    """The columns that could hold a field. Ids and numbers count as text only as a last resort."""
    free = [c for c in free if c.content is not Content.EMPTY] or free
    if field in EVENTS:
        times = [column for column in free if contents.holds_times(column.values)]
        return (field == "time" and times) or [c for c in free if c.title != "" or not c.is_id]
    free = [column for column in free if not column.is_id]
    if field not in TEXT_FIELDS:
        ids = (Content.COUNTER, Content.CODE) if field == "label" else (Content.COUNTER,)
        return [column for column in free if column.content not in ids] or free
    free = [column for column in free if not column.is_metadata] or free
    texts = [column for column in free if column.content is Content.TEXT]
    words = [column for column in free if column.content in (Content.TEXT, Content.LABEL)]
    return (field == "text" and texts) or words or free


def _unused_text(columns: list[Column], choice: Choice, fields: Fields) -> list[Column]:
    if fields in WITHOUT_TEXT:
        return []
    used = [columns[index] for indices in choice for index in indices]
    spare = SPARE_COLUMNS.get(fields, set())
    return [
        column
        for column in columns
        if column not in used
        and (column.content is Content.TEXT or column.key in _CONTENT_NAMES)
        and column.content is not Content.EMPTY
        and not (column.is_metadata or column.key in spare)
        and not _repeats(column, used)
    ]


_CONTENT_NAMES = {*PROMPT_NAMES, *PROMPT_PARTS, "system", "systemprompt", "history"}
"""Columns that are content even where a few short values recur."""


def _repeats(column: Column, used: list[Column]) -> bool:
    """Whether a named column only repeats the used columns, in part or joined together."""
    rows = zip(column.values, *(other.values for other in used), strict=True)
    return column.title is not None and all(
        any(cell in text for text in texts) or all(text in cell for text in texts)
        for cell, *texts in ([str(value or "") for value in row] for row in rows)
    )


def _doubt(
    columns: list[Column],
    fields: Fields,
    named: list[int | None],
    choice: Choice,
    unused: list[Column],
) -> str | None:
    """The reason why a choice cannot be trusted, or None if it can."""
    if missing := [field for field, indices in zip(fields, choice, strict=True) if not indices]:
        return f"no column is left for the {missing[0]}"
    if fields == PREFERENCES and None in named:
        return "the columns' names do not say"
    if unused:
        return f"the text in column {unused[0].name} would be left out"
    chosen = [columns[indices[0]] for indices in choice]
    for field, column, by_name in zip(fields, chosen, named, strict=True):
        if by_name is None and not _suits(column, field, chosen, columns):
            return f"column {column.name} does not look like the {field}"
    order = [c.index for c, field in zip(chosen, fields, strict=True) if field in TEXT_FIELDS]
    if None in named and order != sorted(order):
        return "their order is in doubt"
    return None


def _suits(column: Column, field: str, chosen: list[Column], columns: list[Column]) -> bool:
    """Whether a column's values suit a field that its name does not match."""
    others = [c for c in columns if c not in chosen and c.content is not Content.EMPTY]
    if field == "time":
        is_rating = contents.holds_ratings(column.values) or column.is_metadata
        return contents.holds_times(column.values) or not (is_rating or others)
    if field in EVENTS:
        return column.content is not Content.DATE
    if field == "label":
        rivals = (c for c in others if c.content in (Content.LABEL, Content.NUMBER) and not c.is_id)
        has_prose = any(contents.holds_prose(c.values) for c in chosen if c is not column)
        return not any(rivals) and (has_prose or not contents.holds_prose(column.values))
    if field not in TEXT_FIELDS:
        return True
    if column.is_metadata or (column.content is Content.NESTED):
        return False
    if column.content in (Content.TEXT, Content.LABEL):
        return True
    # Numbers or codes are content only in a table that has nothing else, such as one of sums.
    if column.content is Content.COUNTER and any(c.content is Content.TEXT for c in chosen):
        return False
    return not others and not any(contents.holds_prose(other.values) for other in chosen)


def _unclear(
    name: str,
    columns: list[Column],
    fields: Fields,
    doubt: str,
    choice: Choice,
    unused: list[Column],
) -> UserError:
    def setting(guess: Choice) -> str:
        names = ",".join("+".join(columns[index].name for index in indices) for indices in guess)
        return shlex.quote(f"data.columns={names}")

    listed = "".join(
        f"\n  {column.name}: {column.content.value}"
        + "".join(f", such as {text[:40]!r}" for text in contents.short_texts(column.values)[:1])
        for column in columns[:30]
    )
    advice = f"Give a file with {len(fields)} column(s), or choose among these with data.columns."
    if all(choice):
        advice = f"Choose the {' and '.join(fields)} by name or number, as in {setting(choice)}"
    if all(choice) and unused:
        joined = [sorted(choice[0] + [column.index for column in unused]), *choice[1:]]
        advice += f"\nA plus sign joins columns, as in {setting(joined)}"
    return UserError(
        f"It is not clear where {name} has its {' and '.join(fields)}: {doubt}. "
        f"Its columns are:{listed}\n{advice}"
    )
