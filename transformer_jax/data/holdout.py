"""Which part of the training data is kept for validation, when the user gives none."""

import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from transformer_jax.data.config import DataConfig
from transformer_jax.data.sources import Shard
from transformer_jax.data.tables import Record
from transformer_jax.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")
MOST_SOURCES = 1000
MOST_CHARACTERS = 1_000_000


def source_hash(record: Record) -> int:
    """The same for sources that differ only in case or spacing."""
    source = " ".join(record[0].casefold().split())
    return int.from_bytes(hashlib.blake2b(source.encode(), digest_size=7).digest())


@dataclasses.dataclass(frozen=True)
class Holdout:
    """The rule for one shard. By default it holds out nothing."""

    below: int | None = None
    """Holds out records whose source hashes to less, so no source is on both sides."""
    after: int | None = None
    """Holds out the text after this many characters."""

    def split(self, shard: Shard) -> Iterator[tuple[Record, bool]]:
        """Each record, and whether it is held out."""
        seen = 0
        for record in shard.records():
            if self.after is None:
                yield record, self.below is not None and source_hash(record) < self.below
                continue
            text, cut = record[0], max(self.after - seen, 0)
            if cut < len(text) and seen and not shard.running:
                cut = 0  # Of many documents, none is cut in two.
            seen += len(text)
            if cut:
                yield (text[:cut],), False
            if cut < len(text):
                yield (text[cut:],), True


def by_source(lowest: Sequence[Sequence[int]], records: int, share: float) -> list[Holdout]:
    """`lowest` has each shard's smallest distinct source hashes, more than MOST_SOURCES of them."""
    hashes = sorted(set(itertools.chain.from_iterable(lowest)))
    if len(hashes) < 2:
        raise UserError("One distinct source is too few to hold any out. Add more, or data.valid.")
    distinct = records if len(hashes) > MOST_SOURCES else len(hashes)
    count = min(max(round(share * distinct), 1), MOST_SOURCES, len(hashes) - 1)
    return [Holdout(below=hashes[count])] * len(lowest)


def by_tail(characters: Sequence[int], share: float) -> list[Holdout]:
    """Holds out the end of the corpus, given each shard's size."""
    total = sum(characters)
    if total < 2:
        raise UserError("One character is too little to hold any out. Add more, or data.valid.")
    kept = max(int(total * (1 - share)), total - MOST_CHARACTERS, 1)
    ends = itertools.accumulate(characters)
    return [
        Holdout(after=None if end <= kept else max(kept - (end - size), 0))
        for size, end in zip(characters, ends, strict=True)
    ]


def read_splits(
    read: Callable[[str, DataConfig], Sequence[T]], source: Callable[[T], str], data: DataConfig
) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
    """All of `data.train` in memory, the part to train on, and the examples to validate on."""
    train = every = read(data.training_place, data)
    if data.test:  # A mistake in it should show now, and not after training.
        read(data.test, data)
    if data.valid:
        valid = read(data.valid, data)
    else:
        hashes = [source_hash((source(example),)) for example in every]
        below = by_source([hashes], len(set(hashes)), data.holdout)[0].below or 0
        pairs = list(zip(every, hashes, strict=True))
        train, valid = (
            [e for e, own in pairs if own >= below],
            [e for e, own in pairs if own < below],
        )
    log.info(
        "%s examples to train on, and %s to validate on.", f"{len(train):,}", f"{len(valid):,}"
    )
    return every, train, valid
