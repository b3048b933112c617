"""Readers for annotated text that is no plain table: tagged words, and questions with answers."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from transformer_jax.data import files, sources
from transformer_jax.data.columns import parse_columns
from transformer_jax.data.config import DataConfig
from transformer_jax.data.files import File
from transformer_jax.data.json_lines import json_lines
from transformer_jax.errors import UserError


class Tagged(NamedTuple):
    tokens: tuple[str, ...]
    tags: tuple[str, ...]


class Question(NamedTuple):
    context: str
    question: str
    answers: tuple[str, ...]
    answer_start: int
    """Of the first answer, in characters."""


def read_tagged(spec: str, config: DataConfig) -> list[Tagged]:
    """CoNLL text, with a word and its tag on each line, or JSON Lines with lists of both."""
    columns = parse_columns(config.columns, ("word", "tag"))
    found: list[Tagged] = []
    for file in files.find_all(spec):
        read = _tagged_objects if file.suffix in sources.JSON_NAMES else _conll
        found += read(file, config.encoding, columns)
    sources.report_size(spec, len(found), 0)
    return found


def _conll(file: File, encoding: str, columns: list[str] | None) -> Iterator[Tagged]:
    if columns and not all(column.isdecimal() for column in columns):
        raise UserError(f"{file.name} has no header. Give data.columns as numbers, such as 0,3.")
    word, tag = map(int, columns or ("0", "-1"))
    rows: list[tuple[str, str]] = []
    for number, line in enumerate([*files.without_line_feeds(file.table_lines(encoding)), ""], 1):
        if not line.strip(" \t") or line.startswith("-DOCSTART-"):
            if rows:
                yield Tagged(*zip(*rows, strict=True))
            rows = []
            continue
        cells = [cell for cell in line.split("\t" if "\t" in line else " ") if cell]
        if len(cells) <= max(word, tag, 1):
            raise UserError(
                f"{file.name}, line {number}: too few columns. Each line needs a word and its "
                "tag, and an empty line ends a sentence."
            )
        rows.append((cells[word], cells[tag].strip()))


def _tagged_objects(file: File, encoding: str, columns: list[str] | None) -> Iterator[Tagged]:
    for number, item in json_lines(file.table_lines(encoding), file.name):
        keys = columns or ["tokens", "ner_tags" if "ner_tags" in item else "tags"]
        words, tags = (item.get(key) for key in keys)
        if not (isinstance(words, list) and isinstance(tags, list) and 0 < len(words) == len(tags)):
            raise UserError(
                f"{file.name}, line {number}: {keys[0]!r} and {keys[1]!r} must be lists of the "
                "same length. Other keys can be named with data.columns."
            )
        yield Tagged(tuple(map(str, words)), tuple(map(str, tags)))


def read_questions(spec: str, config: DataConfig) -> list[Question]:
    """SQuAD's JSON, the same as JSON Lines, or a table of question, context and answer."""
    found: list[Question] = []
    for file in files.find_all(spec):
        if config.columns or file.suffix not in sources.JSON_NAMES:
            rows = sources.read_all(file.name, config, sources.QUESTIONS)
            items = [dict(zip(sources.QUESTIONS, row, strict=True)) for row in rows]
        else:
            items = _question_objects(file, config.encoding)
        found += (_question(item, f"{file.name}, question {n}") for n, item in enumerate(items, 1))
    sources.report_size(spec, len(found), 0)
    return found


def _question_objects(file: File, encoding: str) -> list[dict[str, Any]]:
    lines = list(file.table_lines(encoding))
    try:
        paragraphs = [p for part in json.loads("".join(lines))["data"] for p in part["paragraphs"]]
        return [{"context": p["context"], **asked} for p in paragraphs for asked in p["qas"]]
    except (ValueError, KeyError, TypeError):  # not SQuAD's nested layout
        return [item for _, item in json_lines(lines, file.name)]


def _question(item: dict[str, Any], where: str) -> Question:
    try:
        context, question = item["context"], item["question"]
        answers, start = item.get("answers") or [], item.get("answer_start")
        if isinstance(answers, dict):
            answers, start = answers["text"], (answers.get("answer_start") or [None])[0]
        elif answers and isinstance(answers[0], dict):
            answers, start = [a["text"] for a in answers], answers[0].get("answer_start")
        texts = tuple(text.strip() for text in answers or [item.get("answer") or ""])
        if start is None or not context.startswith(texts[0], start):
            start = context.find(texts[0], max((start or 0) - 2, 0))
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{where}: it needs a question, a context and answers, as text.") from None
    if not texts[0] or start < 0:
        raise UserError(f"{where}: its context does not hold its answer. Mend it or remove it.")
    return Question(context, question, texts, start)
