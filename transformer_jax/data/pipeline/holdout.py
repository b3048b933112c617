"""Holds out a part of the training data for validation, when the user gives no `data.valid`."""

import dataclasses
import hashlib
import itertools
import json
import logging
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from transformer_jax.data.config import DataConfig, ResolvedCorpus
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.sources import Shard
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline.survey import MOST_SOURCES, SMALL_DOCUMENT, Survey
from transformer_jax.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")
SourceHash = Callable[[Record], int]

VERSION = 2
"""The version of the rules for splitting and encoding data. A resumed run keeps its version.

Version 1 tells Unicode forms apart, and holds out the end of a whole corpus of documents.
"""
VERSION_FACT = "data_rules"
MOST_CHARACTERS = 1_000_000
HASH_BYTES = 7
HASH_RANGE = 256**HASH_BYTES
HASHED_CHARACTERS = 100_000
"""Texts that begin with this many equal characters count as duplicates."""
FEW_FILES = 100
"""Up to this many files, each is represented, unless that would far exceed the share."""
MANY_DOCUMENTS = 20
"""From this many small files on, some are held out whole, in place of the end of each."""


def version_of(facts: Mapping[str, Any] | None) -> int:
    """The version that a task's facts record. A new model has no facts yet."""
    return VERSION if facts is None else int(facts.get(VERSION_FACT, 1))


def _hash_as_spelled(record: Record) -> int:
    source = " ".join(record[0][:HASHED_CHARACTERS].casefold().split())
    return int.from_bytes(hashlib.blake2b(source.encode(), digest_size=HASH_BYTES).digest())


def source_hash(record: Record) -> int:
    """Hashes a record's first text, ignoring case, spacing and Unicode form."""
    return _hash_as_spelled((unicodedata.normalize("NFKC", record[0][:HASHED_CHARACTERS]),))


def _conversation_hash(record: Record) -> int:
    asked = (turn["content"] for turn in json.loads(record[0]) if turn["role"] != "assistant")
    return source_hash(("\n".join(asked),))


def hash_for(fields: Sequence[str], version: int) -> SourceHash:
    """The hash that identifies duplicates, which must stay on one side of the split."""
    if fields == sources.CONVERSATIONS:
        return _conversation_hash
    return source_hash if version > 1 else _hash_as_spelled


@dataclasses.dataclass(frozen=True)
class Holdout:
    """The rule for one shard. By default it holds out nothing."""

    hashes: frozenset[int] = frozenset()
    """Holds out the records that have one of these hashes."""
    source_hash: SourceHash = source_hash
    after: int | None = None
    """Holds out the text after this many characters."""

    @property
    def stamp(self) -> str:
        return digest(hash(self.hashes), self.source_hash.__name__, self.after)

    def holds(self, record: Record) -> bool:
        return bool(self.hashes) and self.source_hash(record) in self.hashes

    def split(self, shard: Shard) -> Iterator[tuple[Record, bool]]:
        """Each record, and whether it is held out."""
        seen = 0
        for record in shard.records():
            if self.after is None:
                yield record, self.holds(record)
                continue
            text, cut = record[0], max(self.after - seen, 0)
            if cut < len(text) and seen and not shard.running:
                cut = 0  # A shard of many documents is cut between two of them.
            seen += len(text)
            if cut:
                yield (text[:cut],), False
            if cut < len(text):
                yield (text[cut:],), True


def choose(
    surveys: Sequence[Survey], fields: Sequence[str], share: float, version: int
) -> list[Holdout]:
    """The rule for each shard."""
    if fields == sources.DOCUMENTS:
        if sum(survey.characters for survey in surveys) < 2:
            raise _too_little("character")
        return (_by_document if version > 1 else _by_tail)(surveys, share)
    lowest = [[key for key, _ in survey.lowest] for survey in surveys]
    records = sum(survey.records for survey in surveys)
    hashes = sorted(set(itertools.chain.from_iterable(lowest)))
    if version > 1 and len(hashes) > MOST_SOURCES:
        # Hashes are spread evenly, so the lowest tell how many sources there are, within a tenth.
        records = min(records, int(1.1 * MOST_SOURCES * HASH_RANGE / hashes[MOST_SOURCES]))
    held = _lowest_share(hashes, records, share)
    if version > 1 and len(surveys) <= FEW_FILES:
        held |= {own[0] for own in lowest if len(own) >= max(0.5 / share, 2)}
    return [Holdout(held, hash_for(fields, version))] * len(surveys)


def _lowest_share(hashes: Sequence[int], records: int, share: float) -> frozenset[int]:
    """The lowest `share` of sorted, distinct hashes, which are complete up to MOST_SOURCES."""
    if len(hashes) < 2:
        raise _too_little("distinct source")
    distinct = records if len(hashes) > MOST_SOURCES else len(hashes)
    return frozenset(hashes[: min(max(round(share * distinct), 1), MOST_SOURCES, len(hashes) - 1)])


def _by_document(surveys: Sequence[Survey], share: float) -> list[Holdout]:
    """Takes a share of each file: whole documents, or the end of a file that is one document."""
    share = min(share, MOST_CHARACTERS / sum(survey.characters for survey in surveys))
    small = {s.lowest[0][0] for s in surveys if s.records == 1 and s.characters <= SMALL_DOCUMENT}

    def gives_its_end(survey: Survey) -> bool:
        if survey.records == 1:
            return survey.characters > SMALL_DOCUMENT or len(small) < MANY_DOCUMENTS
        return min((size for _, size in survey.lowest), default=0) > MOST_CHARACTERS

    held = _whole_documents([s for s in surveys if not gives_its_end(s)], share)
    if not held and not any(map(gives_its_end, surveys)):
        raise _too_little("distinct document")
    rules = []
    for survey in surveys:
        if survey.records == 1 and survey.lowest[0][0] in held:
            rules.append(Holdout(after=0))
        elif gives_its_end(survey):
            rules.append(Holdout(after=max(int(survey.characters * (1 - share)), 1)))
        else:
            rules.append(Holdout(held if survey.records > 1 else frozenset()))
    return rules


def _whole_documents(surveys: Sequence[Survey], share: float) -> frozenset[int]:
    """Picks documents evenly: one whenever the share of the text seen so far calls for it."""
    held: set[int] = set()
    carried = 0.0
    largest_first = 2 * share * sum(survey.characters for survey in surveys) / (len(surveys) or 1)
    for survey in surveys:
        documents = [(key, size) for key, size in survey.lowest if size <= MOST_CHARACTERS]
        several = len(survey.lowest) > 1
        has_one_to_spare = several and any(size <= largest_first for _, size in documents[:1])
        by_itself = has_one_to_spare and len(surveys) <= FEW_FILES
        due = share * survey.characters + (0 if by_itself else carried)
        for index, (key, size) in enumerate(documents[: len(survey.lowest) - several]):
            if due < size / 2 and not (by_itself and index == 0):
                break
            held.add(key)
            due -= size
        carried = carried if by_itself else due
    every = {key: size for survey in surveys for key, size in survey.lowest}
    if len(every) > 1 and not held:
        held.add(min(every, key=every.__getitem__))
    return frozenset(held if len(held) < len(every) else sorted(held)[:-1])


def _by_tail(surveys: Sequence[Survey], share: float) -> list[Holdout]:
    """Holds out the end of the whole corpus."""
    sizes = [survey.characters for survey in surveys]
    training_size = max(int(sum(sizes) * (1 - share)), sum(sizes) - MOST_CHARACTERS, 1)
    return [
        Holdout(after=None if end <= training_size else max(training_size - (end - size), 0))
        for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)
    ]


def _too_little(unit: str) -> UserError:
    return UserError(f"One {unit} is too little to hold any out. Add more, or data.valid.")


def read_splits(
    read: Callable[[str, DataConfig], Sequence[T]],
    source: Callable[[T], str],
    data: DataConfig,
    version: int = VERSION,
) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """Reads into memory all of `data.train`, its training part, and the validation examples."""
    is_only_scored = isinstance(data, ResolvedCorpus) and not data.train
    train = every = [] if is_only_scored else read(data.training_path, data)
    if data.test:  # A mistake in it should show now, and not after training.
        read(data.test, data)
    if data.valid:
        valid = read(data.valid, data)
    elif is_only_scored or not data.holdout:
        valid = []
    else:
        # Both versions draw the same sources, and the later one adds their duplicates.
        texts = [(source(example),) for example in every]
        spelled = list(map(_hash_as_spelled, texts))
        distinct = sorted(set(spelled))
        drawn = _lowest_share(distinct, len(distinct), data.holdout)
        hashes = list(map(source_hash, texts)) if version > 1 else spelled
        held = {key for key, first in zip(hashes, spelled, strict=True) if first in drawn}
        if held.issuperset(hashes):
            raise _too_little("distinct source")
        train = [example for example, key in zip(every, hashes, strict=True) if key not in held]
        valid = [example for example, key in zip(every, hashes, strict=True) if key in held]
    log.info(
        "%s examples to train on, and %s to validate on.", f"{len(train):,}", f"{len(valid):,}"
    )
    return every, train, valid
