"""The rows of a language model's benchmarks: questions with choices, and passages to complete."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import columns, sources, tables
from transformer_jax.data.formats.columns import Fields
from transformer_jax.data.io import splits
from transformer_jax.errors import UserError

CHOICES = ("query", "choices", "gold")
LAST_WORDS = ("context", "continuation")


class Question(NamedTuple):
    """A passage to complete is a question with one choice."""

    query: str
    choices: tuple[str, ...]
    gold: int
    """The index of the right choice."""


def fields_of(spec: str, config: DataConfig) -> Fields | None:
    """CHOICES or LAST_WORDS, if the first file has columns of those names."""
    header = sources.first_header(spec, config, CHOICES, LAST_WORDS)
    return next((x for x in (CHOICES, LAST_WORDS) if columns.has_names(header, x)), None)


def read_questions(spec: str, config: DataConfig, fields: Fields) -> list[Question]:
    make: Callable[..., Question] = _with_choices if fields == CHOICES else _with_last_word
    questions = [make(where, *cells) for where, cells in _rows(spec, config, fields)]
    sources.report_size(spec, len(questions), 0)
    return questions


def _rows(spec: str, config: DataConfig, fields: Fields) -> Iterator[tuple[str, list[Any]]]:
    names = columns.parse_columns(config.columns, fields)
    for file in splits.data_files(spec, config):
        table = tables.open_table(
            file, config.encoding, names, lambda row: columns.has_names(row, fields)
        )
        if not table.sample:
            continue
        choice = columns.named_choice(table.name, table.header, names or fields)
        if any(indices[1:] for indices in choice):
            raise UserError("A benchmark takes one column for each entry of data.columns.")
        for number, cells in table.rows:
            if table.header and not table.has_objects:
                tables.check_width(table, number, cells, len(table.header))
            picked = [cells[index] if index < len(cells) else None for (index,) in choice]
            yield table.where(number), picked


def _with_choices(where: str, query: Any, choices: Any, gold: Any) -> Question:
    if isinstance(choices, str):  # A cell of a table holds the list's JSON.
        try:
            choices = json.loads(choices)
        except (ValueError, RecursionError):
            choices = None
    if not isinstance(choices, list) or len(choices) < 2:
        raise UserError(f'{where}: choices must list two or more texts, as in ["yes", "no"].')
    texts = tuple(_text(where, f"choice {n}", choice) for n, choice in enumerate(choices))
    if (index := str(gold).strip().removesuffix(".0")) not in map(str, range(len(texts))):
        raise UserError(
            f"{where}: gold is {str(gold)[:40]!r}. Give the number of the right choice, from 0 to "
            f"{len(texts) - 1}."
        )
    return Question(_text(where, "the query", query), texts, int(index))


def _with_last_word(where: str, context: Any, continuation: Any) -> Question:
    word = _text(where, "the continuation", continuation).removeprefix(" ")
    return Question(_text(where, "the context", context), (word,), 0)


def _text(where: str, name: str, value: Any) -> str:
    text = str(value) if isinstance(value, str | int | float) else ""
    if not text.strip():
        raise UserError(f"{where}: {name} is empty or not text. Mend that row.")
    try:
        return text.encode().decode()
    except UnicodeError:
        raise UserError(f"{where}: {name} holds half of a character. Mend that row.") from None
