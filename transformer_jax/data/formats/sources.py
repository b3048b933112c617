"""Turns a `data.*` setting into shards, each a stream of records."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from transformer_jax.data.config import DataConfig, ResolvedCorpus
from transformer_jax.data.formats import columns, fasta, synthetic, tables, tfds
from transformer_jax.data.formats.column_names import match_names
from transformer_jax.data.formats.columns import CONVERSATIONS as CONVERSATIONS
from transformer_jax.data.formats.columns import DOCUMENTS as DOCUMENTS
from transformer_jax.data.formats.columns import PAIRS as PAIRS
from transformer_jax.data.formats.columns import PREFERENCES as PREFERENCES
from transformer_jax.data.formats.columns import Fields, parse_columns
from transformer_jax.data.formats.contents import Content
from transformer_jax.data.formats.conversations import canonical_json
from transformer_jax.data.formats.records import RecordReader, record_maker, titles_of
from transformer_jax.data.formats.tables import TABLE_SUFFIXES, Record, Table
from transformer_jax.data.io import files, splits
from transformer_jax.data.io.files import File
from transformer_jax.errors import UserError, redact

log = logging.getLogger(__name__)

T = TypeVar("T")
VERSION = 2
"""A part of each cache key. Raise it when the same file gives different records."""
CHUNK = 2**16
"""Running text is read in chunks of whole lines, of about this many characters."""
LONGEST_CHUNK = 2**20
"""A line with more characters than this is cut into several chunks."""


@dataclasses.dataclass(frozen=True)
class Shard:
    stamp: str
    """A cache key that changes whenever the records do, and is known without reading them."""
    read: Callable[[], Iterable[Record]]
    running: bool = False
    """Whether the records are the chunks of one running text, and not separate examples."""

    def usable(self, record: Record) -> bool:
        return self.running or is_complete(record)

    def records(self) -> Iterator[Record]:
        return filter(self.usable, self.read())


class Located(NamedTuple):
    """A record with the row that it is from, for messages."""

    record: Record
    table: Table
    number: int

    @property
    def where(self) -> str:
        return self.table.where(self.number)


def open_shards(spec: str, config: DataConfig, fields: Sequence[str]) -> list[Shard]:
    """Opens a split as shards. `fields` names a record's texts, such as PAIRS or DOCUMENTS."""
    fields = tuple(fields)
    if fields == CONVERSATIONS and _mixes_in_pairs(spec, config):
        return list(map(_as_conversations, open_shards(spec, config, PAIRS)))
    names = parse_columns(config.columns, fields)
    # A run's held-out file was checked, if at all, as a part of its training data.
    any_order = config.role_order == "any" or spec not in (config.train, config.valid, config.test)
    if spec == "synthetic":
        read = functools.partial(synthetic.records, config.vocabulary, len(fields))
        return [Shard(files.digest(spec, config.vocabulary, fields), read, len(fields) == 1)]
    if spec.startswith("tfds:"):
        names, parts = tfds.parts(spec, names, fields)
        reader = RecordReader(fields, names, any_order=any_order)
        return [
            _table_shard(files.digest(VERSION, part_stamp), table, reader)
            for part_stamp, table in parts
        ]

    groups = _file_groups(spec, config, fields)
    read_settings: tuple[object, ...] = VERSION, config.encoding, names, fields
    read_settings += (any_order,) if fields == CONVERSATIONS else ()
    if fields == PAIRS and _are_aligned(groups):
        return [
            Shard(
                files.digest(source.stamp, target.stamp, read_settings),
                functools.partial(_aligned, source, target, config.encoding),
            )
            for source, target in _side_by_side(spec, groups)
        ]
    reader = _reader(groups[0][0], config, fields, any_order)
    ordering = _ordering_files(groups[0][0], config) if len(fields) > 1 and not names else []
    first = [file.stamp for file in ordering]
    return [
        _file_shard(file, files.digest(file.stamp, first, read_settings), config.encoding, reader)
        for group in groups
        for file in group
    ]


def read_all(spec: str, config: DataConfig, fields: Sequence[str]) -> list[Record]:
    """Reads a whole split into memory, as named tuples of strings.

    Rows with an empty field are skipped and counted. A file of running text is one record.

    Args:
        config: The `data.*` settings.
        fields: The names of a record's texts. Each is filled from the column of its name, unless
            `data.columns` chooses another.

    Example:
        records = tj.read_all("topics.tsv", config.data, ("text", "topics"))
    """
    return read_shards(spec, open_shards(spec, config, fields))


def read_shards(spec: str, shards: Iterable[Shard]) -> list[Record]:
    records: list[Record] = []
    count = 0
    for shard in shards:
        found = shard.read()
        if shard.running:
            found = [record_maker(DOCUMENTS)(["".join(text for (text,) in found)])]
        for record in found:
            count += 1
            if is_complete(record):
                records.append(record)
    report_size(spec, len(records), count - len(records))
    return records


def read_located(spec: str, config: DataConfig, fields: Fields) -> list[Located]:
    """Like `read_all`, but only for tables, and with the row that each record is from."""
    if spec.startswith("tfds:"):
        names, parts = tfds.parts(spec, parse_columns(config.columns, fields), fields)
        return locate(spec, (table() for _, table in parts), RecordReader(fields, names))
    found = splits.data_files(spec, config)
    reader = _reader(found[0], config, fields)
    return locate(spec, (reader.open(file, config.encoding) for file in found), reader)


def locate(spec: str, opened: Iterable[Table], reader: RecordReader) -> list[Located]:
    """The complete records of a split's tables."""
    rows = [Located(record, table, n) for table in opened for n, record in reader.read(table)]
    complete = [row for row in rows if is_complete(row.record)]
    report_size(spec, len(complete), len(rows) - len(complete))
    return complete


def first_columns(spec: str, config: DataConfig, *kinds: Fields) -> list[columns.Column]:
    """The columns of the first file, from which a task infers the kind of its records."""
    return _columns_of(_first_file(spec, config), config, *kinds)


def first_header(spec: str, config: DataConfig, *kinds: Fields) -> list[str]:
    """The names of the first file's columns, or none if that is not a table."""
    return [column.title or "" for column in _table_columns(spec, config, *kinds)]


def _columns_of(file: File, config: DataConfig, *kinds: Fields) -> list[columns.Column]:
    names = config.columns.split(",") if config.columns else None
    table = tables.open_table(
        file, config.encoding, names, lambda row: any(columns.has_names(row, x) for x in kinds)
    )
    return columns.describe_columns(table.header, table.sample)


def is_aligned(spec: str, config: DataConfig) -> bool:
    """Whether a setting names aligned files of text, and not tables."""
    return splits.is_path(spec) and _are_aligned(
        splits.file_groups(spec, config, _is_table, quiet=True)
    )


def _are_aligned(groups: list[list[File]]) -> bool:
    return len(groups) > 1 and not all(_is_table(group[0]) for group in groups)


def _mixes_in_pairs(spec: str, config: DataConfig) -> bool:
    """Whether a corpus among conversations has prompts and answers instead."""
    is_mixed = isinstance(config, ResolvedCorpus) and config.is_mixed
    return is_mixed and holds_pairs(config.replace(train=spec))


def _as_conversations(pairs: Shard) -> Shard:
    def read() -> Iterator[Record]:
        for pair in pairs.read():
            turns = [
                {"role": r, "content": x} for r, x in zip(("user", "assistant"), pair, strict=True)
            ]
            yield (canonical_json(turns, "") if is_complete(pair) else "",)

    return Shard(files.digest(pairs.stamp, CONVERSATIONS), read)


def holds_pairs(config: DataConfig) -> bool:
    """Whether the training data has prompts and answers, and not documents."""
    if config.columns:
        return "," in config.columns
    found = _training_columns(config)
    header = [column.title or "" for column in found]
    is_text = any(title.strip().lower() == "text" for title in header)
    return columns.has_names(header, PAIRS) and not (is_text or _has_turns(found, None))


def holds_conversations(config: DataConfig) -> bool:
    """Whether the training data has `messages`, or ShareGPT's `conversations`."""
    if config.columns and ("," in config.columns or "+" in config.columns):
        return False
    return _has_turns(_training_columns(config), config.columns)


def _has_turns(found: list[columns.Column], name: str | None) -> bool:
    """Whether the column of this name, or else of a usual one, holds lists of turns."""
    header = [column.title or "" for column in found]
    if name and any(header):
        index: int | None = columns.named_choice("data.train", header, [name])[0][0]
    else:
        (index,) = match_names(header, CONVERSATIONS)
    if index is None:
        return False
    is_json = any(str(value).lstrip().startswith("[{") for value in found[index].values[:5])
    return found[index].content is Content.NESTED or is_json


def report_size(spec: str, usable: int, skipped: int) -> None:
    name = redact(spec)
    if not usable:
        detail = f": all {skipped:,} example(s) have an empty part" if skipped else ""
        raise UserError(f"{name} is empty{detail}. Give a file that has text in it.")
    log.info("%s: %s record(s) used, %s skipped.", name, f"{usable:,}", f"{skipped:,}")
    if skipped:
        log.warning("Skipped %s example(s) with an empty side or text.", f"{skipped:,}")


def gather(items: Iterable[T], enough: int, measure: Callable[[T], int]) -> Iterator[list[T]]:
    """Groups items into lists, and ends each list once its measures add up to `enough`."""
    run: list[T] = []
    size = 0
    for item in items:
        run.append(item)
        size += measure(item)
        if size >= enough:
            yield run
            run, size = [], 0
    if size:
        yield run


def is_complete(record: Record) -> bool:
    return all(map(str.strip, record))


def _is_table(file: File) -> bool:
    return file.suffix in TABLE_SUFFIXES


def _file_groups(spec: str, config: DataConfig, fields: Fields) -> list[list[File]]:
    """The data files. A README counts as data only among plain-text documents."""
    return splits.file_groups(spec, config, lambda file: fields != DOCUMENTS or _is_table(file))


def _first_file(spec: str, config: DataConfig) -> File:
    return splits.file_groups(spec, config, _is_table, quiet=True)[0][0]


def _training_columns(config: DataConfig) -> list[columns.Column]:
    return _table_columns(config.train, config, PAIRS, DOCUMENTS, CONVERSATIONS)


def _table_columns(spec: str | None, config: DataConfig, *kinds: Fields) -> list[columns.Column]:
    """The columns of the first file, or none if that is not a table."""
    if not (spec and splits.is_path(spec) and _is_table(file := _first_file(spec, config))):
        return []
    return _columns_of(file, config, *kinds)


def _ordering_files(first: File, config: DataConfig) -> list[File]:
    """The first files of the whole mixture, of the training data, and of the split being read."""
    found = []
    for spec in dict.fromkeys((getattr(config, "ordered_like", None), config.train)):
        with contextlib.suppress(UserError):  # The training data may be gone.
            found += [_first_file(spec, config)] if spec and splits.is_path(spec) else []
    return [*found, first]


def _reader(
    first: File, config: DataConfig, fields: Fields, any_order: bool = False
) -> RecordReader:
    def usual_titles() -> list[list[str]]:
        alone, found = RecordReader(fields, None), []
        for file in _ordering_files(first, config):
            with contextlib.suppress(UserError):  # It may be no table.
                table = alone.open(file, config.encoding)
                found.append(titles_of(table, alone.choose(table, table.sample)))
        return found

    return RecordReader(fields, parse_columns(config.columns, fields), usual_titles, any_order)


def _table_shard(stamp: str, table: Callable[[], Table], reader: RecordReader) -> Shard:
    return Shard(stamp, lambda: map(operator.itemgetter(1), reader.read(table())))


def _file_shard(file: File, stamp: str, encoding: str, reader: RecordReader) -> Shard:
    table, make = functools.partial(reader.open, file, encoding), record_maker(DOCUMENTS)
    if reader.fields != DOCUMENTS:
        return _table_shard(stamp, table, reader)
    if file.suffix in fasta.SUFFIXES:
        return Shard(stamp, lambda: (make([str(x)]) for x in fasta.read(file, encoding)))
    if _is_table(file) and (file.suffix != ".tsv" or reader.names or table().header):
        return _table_shard(stamp, table, reader)

    def chunks() -> Iterator[Record]:
        groups = gather(file.lines(encoding, LONGEST_CHUNK), CHUNK, len)
        return (make(["".join(lines)]) for lines in groups)

    return Shard(stamp, chunks, running=True)


def _side_by_side(spec: str, groups: list[list[File]]) -> Iterator[tuple[File, File]]:
    if len(groups) > 2 or len(groups[0]) != len(groups[1]):
        raise UserError(
            f"{spec} gives {' and '.join(str(len(group)) for group in groups)} "
            "files. Aligned data is SOURCE,TARGET with as many files on each side; either may be "
            "a glob."
        )
    return zip(*groups, strict=True)


def _aligned(source: File, target: File, encoding: str) -> Iterator[Record]:
    _refuse_tables(source, target, encoding)
    make = record_maker(PAIRS)
    sides = [files.without_line_feeds(file.lines(encoding)) for file in (source, target)]
    for count, pair in enumerate(itertools.zip_longest(*sides)):
        if None not in pair:
            yield make(pair)
            continue
        rest = [
            [] if line is None else [line.strip(), *map(str.strip, side)]
            for line, side in zip(pair, sides, strict=True)
        ]
        if any(rest[0] + rest[1]):  # Blank lines at the very end do no harm.
            raise UserError(
                f"{source.name} has {count + len(rest[0])} lines and {target.name} has "
                f"{count + len(rest[1])}. Aligned files need one translation for each line."
            )
        return


def _refuse_tables(source: File, target: File, encoding: str) -> None:
    def has_columns(file: File) -> bool:
        if _is_table(file) and file.suffix != ".tsv":
            return True
        top = [line.strip() for line in itertools.islice(file.lines(encoding), 20)]
        return any(top) and all("\t" in line for line in top if line)

    if any(map(_is_table, filter(has_columns, (source, target)))) or (
        has_columns(source) and has_columns(target)
    ):
        raise UserError(
            f"{source.name} and {target.name} look like tables, and SOURCE,TARGET is for aligned "
            "files with one text a line. To read both as tables, name their folder or a glob, or "
            "end their names in .tsv."
        )
