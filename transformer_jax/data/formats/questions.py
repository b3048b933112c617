"""Reads questions, their contexts, and answers that are spans of the contexts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources, tables
from transformer_jax.data.formats.columns import QUESTIONS, parse_columns
from transformer_jax.data.formats.records import RecordReader
from transformer_jax.data.io import splits
from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError


class Question(NamedTuple):
    context: str
    question: str
    answers: tuple[str, ...]
    """Empty if the context does not answer the question, as in SQuAD 2."""
    answer_start: int
    """The first answer's offset in the context, in characters."""


def read_questions(spec: str, config: DataConfig) -> list[Question]:
    """Reads SQuAD's JSON, its questions as objects, or a table of the three fields."""
    reader = RecordReader(QUESTIONS, parse_columns(config.columns, QUESTIONS))
    found: list[Question] = []
    skipped = 0
    for file in splits.data_files(spec, config):
        if file.suffix in tables.OBJECT_SUFFIXES and not config.columns:
            found += _from_objects(file, config.encoding)
            continue
        table = tables.open_table(file, config.encoding, reader.names, reader.is_header)
        for number, record in reader.read(table):
            if sources.is_complete(record):
                item = dict(zip(QUESTIONS, record, strict=True))
                found.append(_question(item, table.where(number)))
            else:
                skipped += 1
    sources.report_size(spec, len(found), skipped)
    return found


def _from_objects(file: File, encoding: str) -> Iterator[Question]:
    objects = (item for _, item in tables.read_objects(file, encoding)[0])
    try:
        items = [
            {"context": paragraph["context"], **asked}
            for item in objects
            for paragraph in item.get("paragraphs", [item])
            for asked in paragraph.get("qas", [paragraph])
        ]
    except (KeyError, TypeError, AttributeError):
        raise UserError(
            f"{file.name} is not in SQuAD's format, in which each question has a context. "
            "Name its question, context and answer with data.columns."
        ) from None
    return (_question(item, f"{file.name}, question {n}") for n, item in enumerate(items, 1))


def _question(item: dict[str, Any], where: str) -> Question:
    try:
        context, question = item["context"], item["question"]
        if not isinstance(question, str):
            raise TypeError
        listed = item.get("answers")
        is_empty = (listed.get("text") if isinstance(listed, dict) else listed) == []
        has_none = item.get("is_impossible") is True or (is_empty and not item.get("answer"))
        if has_none and isinstance(context, str):
            return Question(context, question, (), 0)
        answers, start = listed or [], item.get("answer_start")
        if isinstance(answers, dict):
            answers, start = answers["text"], (answers.get("answer_start") or [None])[0]
        elif answers and isinstance(answers[0], dict):
            answers, start = [a["text"] for a in answers], answers[0].get("answer_start")
        texts = tuple(text.strip() for text in answers or [item.get("answer") or ""])
        if start is None or not context.startswith(texts[0], start):
            start = context.find(texts[0], max((start or 0) - 2, 0))
    except (LookupError, TypeError, AttributeError):
        raise UserError(f"{where}: it needs a question, a context and answers, as text.") from None
    if not texts[0] or start < 0:
        raise UserError(f"{where}: its context does not hold its answer. Mend it or remove it.")
    return Question(context, question, texts, start)
