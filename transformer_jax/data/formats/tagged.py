"""Sentences with a tag for each word: in CoNLL's columns, in a sheet, or as lists."""

import ast
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources, tables
from transformer_jax.data.formats.column_names import key, match_names
from transformer_jax.data.formats.columns import has_names, named_choice, parse_columns
from transformer_jax.data.formats.headers import TOP, Row
from transformer_jax.data.io import splits
from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError

log = logging.getLogger(__name__)

FIELDS = ("word", "tag")
SENTENCE_NAMES = {"sentence", "sentence#", "sentenceid", "sentid", "sentenceidx", "sentenceno"}
"""A column in which a new value begins a sentence."""
COMMENT = re.compile(r"# ?(\w+ = |newdoc|newpar)")
CONLLU_WIDTH, CONLLU_WORD, CONLLU_TAG = 10, 1, 3


class Tagged(NamedTuple):
    tokens: tuple[str, ...]
    tags: tuple[str, ...]


def read_tagged(spec: str, config: DataConfig) -> list[Tagged]:
    """Reads rows of one word and its tag, or objects with a list of words and one of tags."""
    names = parse_columns(config.columns, FIELDS)
    found: list[Tagged] = []
    for file in splits.data_files(spec, config):
        read = _from_objects if file.suffix in tables.OBJECT_SUFFIXES else _from_columns
        sentences = [_with_names(x, config.tags, file) for x in read(file, config.encoding, names)]
        if sentences and not found:
            example = " ".join(map("/".join, list(zip(*sentences[0], strict=True))[:12]))
            log.info("%s: words and their tags. For example: %r", file.name, example)
        found += sentences
    sources.report_size(spec, len(found), 0)
    return found


def _with_names(sentence: Tagged, setting: str | None, file: File) -> Tagged:
    """Replaces tags that are numbers by their names in `data.tags`."""
    if not (setting and all(map(str.isdecimal, sentence.tags))):
        return sentence
    names = [name.strip() for name in setting.split(",")]
    if (highest := max(map(int, sentence.tags))) >= len(names):
        raise UserError(f"{file.name} has the tag {highest}, and data.tags has {len(names)} names.")
    return sentence._replace(tags=tuple(names[int(tag)] for tag in sentence.tags))


def _from_objects(file: File, encoding: str, names: list[str] | None) -> Iterator[Tagged]:
    objects, unit = tables.read_objects(file, encoding)
    for number, item in objects:
        where, keys = f"{file.name}, {unit} {number}", list(item)
        word, tag = _indices(where, keys, names)
        yield _from_lists(item[keys[word]], item[keys[tag]], where)


def _from_lists(words: Any, tags: Any, where: str) -> Tagged:
    if not (isinstance(words, list) and isinstance(tags, list) and 0 < len(words) == len(tags)):
        raise UserError(
            f"{where}: the words and the tags must be lists of the same length. "
            "Others can be named with data.columns."
        )
    return Tagged(tuple(map(str, words)), tuple(map(str, tags)))


def _indices(where: str, header: list[str], names: list[str] | None) -> tuple[int, int]:
    if names:
        word, tag = named_choice(where, header, names)
        return word[0], tag[0]
    first, second = match_names(header, FIELDS)
    if first is None or second is None:
        raise UserError(
            f"{where}: it is not clear which of {header} are the words and the tags. "
            "Name them, as in data.columns=tokens,ner_tags"
        )
    return first, second


def _from_columns(file: File, encoding: str, names: list[str] | None) -> Iterator[Tagged]:
    rows = list(_cells(file, encoding))
    filled = [cells for _, cells in rows if cells]
    if not filled:
        return
    titles = [name for name in names or [] if not name.isdecimal()]
    headers = (cells for cells in filled[:TOP] if _is_header(cells, titles))
    sentence = None
    if top := next(headers, filled[0] if titles else None):
        word, tag = _indices(file.name, top, names)
        sentence = next((n for n, x in enumerate(top) if key(x) in SENTENCE_NAMES), None)
        sentence = None if sentence in (word, tag) else sentence
        rows = rows[[cells for _, cells in rows].index(top) :]
        rows = [row for row in rows if row[1] != top and (row[1] or sentence is None)]
    elif names:
        word, tag = map(int, names)
    else:
        word, tag = _unnamed_columns(file, filled)
    for group in _sentences(rows, sentence):
        pairs = []
        for number, cells in group:
            where = f"{file.name}, line {number}"
            if len(cells) == CONLLU_WIDTH and re.fullmatch(r"\d+[-.]\d+", cells[0]):
                continue  # CoNLL-U gives a contraction a row of its own, beside those of its words.
            if len(cells) <= max(word, tag, 1) or not (cells[word] and cells[tag].strip()):
                raise UserError(
                    f"{where}: too few columns. Each line needs a word and its tag, and an empty "
                    "line ends a sentence."
                )
            if " " in cells[tag].strip() or cells[tag].startswith("['"):  # a sentence in one row
                yield _from_lists(_as_list(cells[word]), _as_list(cells[tag]), where)
            else:
                pairs.append((cells[word], cells[tag].strip()))
        if pairs:
            yield Tagged(*zip(*pairs, strict=True))


def _is_header(cells: list[str], titles: list[str]) -> bool:
    if titles:
        return set(map(key, titles)) <= set(map(key, cells))
    return has_names(cells, FIELDS)


def _cells(file: File, encoding: str) -> Iterator[Row]:
    """Yields each row's cells. A row that separates two sentences has none."""
    if file.suffix in tables.SHEET_SUFFIXES:
        for number, cells in tables.read_cells(file, encoding)[0]:
            yield number, [cell.strip() for cell in cells] if "".join(cells).strip() else []
        return
    for number, line in enumerate(file.table_lines(encoding), 1):
        line = line.rstrip("\n\t ")
        if not line or line.startswith("-DOCSTART-") or COMMENT.match(line):
            yield number, []
        else:
            yield number, line.split("\t") if "\t" in line else list(filter(None, line.split(" ")))


def _unnamed_columns(file: File, rows: list[list[str]]) -> tuple[int, int]:
    """The word and tag columns: the first and last, unless the rows are numbered."""
    if len(rows[0]) < 3 or not all(cells[0][:1].isdecimal() for cells in rows[:200]):
        return 0, -1
    if len(rows[0]) == CONLLU_WIDTH:
        return CONLLU_WORD, CONLLU_TAG
    if len(rows[0]) == 3:
        return 1, 2
    raise UserError(
        f"It is not clear where {file.name} has its words and tags: its first row is {rows[0]}. "
        "Choose them by number from 0, as in data.columns=1,2"
    )


def _sentences(rows: Iterable[Row], column: int | None) -> Iterator[list[Row]]:
    """Groups rows into sentences, which end at an empty row or a new value in `column`."""
    for is_filled, group in itertools.groupby(rows, lambda row: bool(row[1])):
        sentence: list[Row] = []
        current = ""
        for row in group if is_filled else ():
            value = "".join(row[1][column : column + 1]) if column is not None else ""
            if sentence and value not in ("", current):
                yield sentence
                sentence = []
            current = value or current
            sentence.append(row)
        if sentence:
            yield sentence


def _as_list(cell: str) -> Any:
    """Parses a cell as a Python or JSON list, or else splits it at spaces."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return cell.split()
    try:
        return ast.literal_eval(cell)
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return None
