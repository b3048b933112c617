"""Turns a `data.*` setting into shards, each a stream of records."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from transformer_jax.data import fasta, files, synthetic, tables, tfds
from transformer_jax.data.columns import known_columns, parse_columns
from transformer_jax.data.config import DataConfig
from transformer_jax.data.files import File
from transformer_jax.data.json_lines import json_lines, read_jsonl
from transformer_jax.data.tables import Record
from transformer_jax.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")
PAIRS = ("source", "target")
DOCUMENTS = ("text",)
CONVERSATIONS = ("messages",)
LABELLED = ("text", "label")
LABELLED_PAIRS = ("sentence1", "sentence2", "label")
QUESTIONS = ("question", "context", "answer")
JSON_NAMES = (".jsonl", ".ndjson", ".json")
TABLE_NAMES = {".csv", ".tsv", *JSON_NAMES}
PIECE = 2**16
"""Running text is read in pieces of about this many characters."""


@dataclasses.dataclass(frozen=True)
class Shard:
    stamp: str
    """Changes whenever the records do, and is known without reading them."""
    read: Callable[[], Iterable[Record]]
    running: bool = False
    """The records are the pieces of one document."""

    def usable(self, record: Record) -> bool:
        return self.running or all(text.strip() for text in record)

    def records(self) -> Iterator[Record]:
        return filter(self.usable, self.read())


def open_shards(spec: str, config: DataConfig, fields: Sequence[str]) -> list[Shard]:
    """`fields` names the texts of a record, such as PAIRS or DOCUMENTS."""
    columns = parse_columns(config.columns, fields)
    if spec == "synthetic":
        read = functools.partial(synthetic.records, config.vocabulary, len(fields))
        return [Shard(files.digest(spec, config.vocabulary, fields), read, len(fields) == 1)]
    if spec.startswith("tfds:"):
        return [Shard(stamp, read) for stamp, read in tfds.parts(spec, columns, fields)]

    groups = [files.find(place) for place in files.split_places(spec)]
    how = config.encoding, columns, fields
    if fields == PAIRS and len(groups) > 1 and not all(g[0].suffix in TABLE_NAMES for g in groups):
        if len(groups) > 2 or len(groups[0]) != len(groups[1]):
            raise UserError(
                f"{spec} gives {' and '.join(str(len(group)) for group in groups)} files. Aligned "
                "data is SOURCE,TARGET with as many files on each side; either may be a glob."
            )
        return [
            Shard(files.digest(a.stamp, b.stamp, how), functools.partial(_aligned, a, b, how[0]))
            for a, b in zip(*groups, strict=True)
        ]
    return [_one_file(file, *how) for group in groups for file in group]


def read_all(spec: str, config: DataConfig, fields: Sequence[str]) -> list[Record]:
    """A whole split in memory, with each document in one piece."""
    records: list[Record] = []
    skipped = 0
    for shard in open_shards(spec, config, fields):
        found = [("".join(text for (text,) in shard.read()),)] if shard.running else shard.read()
        for record in found:
            if all(text.strip() for text in record):
                records.append(record)
            else:
                skipped += 1
    report_size(spec, len(records), skipped)
    return records


def first_row(spec: str, config: DataConfig, *kinds: Sequence[str]) -> list[str]:
    """The first file's header or first cells, from which a task tells what kind it is given."""
    file = files.find_all(spec)[0]
    if file.suffix in JSON_NAMES:
        objects = json_lines(file.table_lines(config.encoding), file.name)
        return next((list(item) for _, item in objects), [])
    table = tables.open_table(
        file,
        config.encoding,
        config.columns.split(",") if config.columns else None,
        lambda row: any(known_columns(row, usual) for usual in kinds),
        is_csv=file.suffix == ".csv",
    )
    return table.header or next((cells for _, cells in table.rows), [])


def holds_pairs(config: DataConfig) -> bool:
    """Whether the training data has two named columns, or a header that is known for pairs."""
    spec = config.train or "synthetic"
    if config.columns or spec == "synthetic" or spec.startswith("tfds:"):
        return "," in (config.columns or "")
    if files.find_all(spec)[0].suffix not in TABLE_NAMES:
        return False
    row = first_row(spec, config, PAIRS, DOCUMENTS)
    return bool(known_columns(row, PAIRS) and not known_columns(row, DOCUMENTS))


def holds_conversations(config: DataConfig) -> bool:
    """Whether the training data has `messages`, or ShareGPT's `conversations`."""
    spec = config.train or "synthetic"
    if config.columns or spec == "synthetic" or spec.startswith("tfds:"):
        return False
    is_json = files.find_all(spec)[0].suffix in JSON_NAMES
    return is_json and bool(known_columns(first_row(spec, config), CONVERSATIONS))


def report_size(spec: str, usable: int, skipped: int) -> None:
    if not usable:
        detail = f": all {skipped:,} example(s) have an empty part" if skipped else ""
        raise UserError(f"{spec} is empty{detail}. Give a file that has text in it.")
    if skipped:
        log.warning("Skipped %s example(s) with an empty side or text.", f"{skipped:,}")


def _one_file(file: File, encoding: str, columns: list[str] | None, fields: Sequence[str]) -> Shard:
    stamp = files.digest(file.stamp, encoding, columns, fields)
    if fields == DOCUMENTS and file.suffix in fasta.SUFFIXES:
        return Shard(stamp, lambda: ((str(record),) for record in fasta.read(file, encoding)))
    is_table = file.suffix in TABLE_NAMES and (columns or file.suffix != ".tsv")
    if fields == DOCUMENTS and not is_table:
        return Shard(stamp, lambda: _pieces(file.lines(encoding)), running=True)
    read = read_jsonl if file.suffix in JSON_NAMES else tables.read_table
    return Shard(stamp, lambda: read(file, encoding, columns, fields))


def _pieces(lines: Iterable[str]) -> Iterator[Record]:
    return (("".join(piece),) for piece in gather(lines, PIECE, len))


def gather(items: Iterable[T], enough: int, measure: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items, each as short as it can be and still measure `enough`."""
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


def _aligned(source: File, target: File, encoding: str) -> Iterator[Record]:
    sides = [files.without_line_feeds(file.lines(encoding)) for file in (source, target)]
    for count, pair in enumerate(itertools.zip_longest(*sides)):
        if None not in pair:
            yield pair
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
