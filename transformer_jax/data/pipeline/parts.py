"""The work on one shard of a corpus, whose result is kept in the cache."""

import io
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from transformer_jax.data.formats import sources
from transformer_jax.data.formats.sources import Shard
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.cache import Cache
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import holdout, token_stream
from transformer_jax.data.pipeline.holdout import Holdout
from transformer_jax.data.pipeline.overlap import LONG_PASSAGE, Overlap
from transformer_jax.data.pipeline.survey import CHUNK_CHARACTERS, Survey, size_of
from transformer_jax.data.pipeline.token_stream import RecordEncoder, storage_type

log = logging.getLogger(__name__)

T = TypeVar("T")


class Part(NamedTuple):
    """A shard, with what is known of it before it is tokenised."""

    shard: Shard
    survey: Survey
    rule: Holdout
    overlap: Overlap = Overlap()

    @property
    def stamp(self) -> str:
        return digest(self.survey.digest, self.rule.stamp, self.overlap.stamp)

    def training_records(self, stride: int = 1) -> Iterator[Record]:
        """The records to train on, or an even sample of one in `stride`."""
        if self.rule.after is None:  # Records that are passed over need no hash.
            spaced = itertools.islice(self.shard.records(), 0, None, stride)
            records: Iterator[Record] = itertools.filterfalse(self.rule.holds, spaced)
        else:
            kept = (record for record, held in self.rule.split(self.shard) if not held)
            records = itertools.islice(kept, 0, None, stride)
        return filter(None, map(self.overlap.without, records))


def held_out_records(cache: Cache, part: Part) -> list[Record]:
    """The distinct records that a shard holds out, for use before it is tokenised."""

    def read() -> list[Record]:
        return list(dict.fromkeys(record for record, held in part.rule.split(part.shard) if held))

    if not part.rule.hashes and part.rule.after is None:
        return []
    return list(map(tuple, cache.memoise(f"{part.stamp}.held", read)))


def each(host: tuple[int, int], items: Sequence[T], work: Callable[[T], Any]) -> list[Any]:
    """Maps `work` over the items.

    Each host starts at a different one, and finds in the cache what the others have finished.
    """
    if len(items) == 1:  # Another thread could not reuse the memory that this one has freed.
        return [work(items[0])]
    order = np.roll(np.arange(len(items)), -(len(items) * host[0] // host[1])).tolist()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        results = dict(zip(order, pool.map(work, [items[i] for i in order]), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [results[index] for index in range(len(items))]


def tokenised(
    cache: Cache, name: str, part: Part, encoder: RecordEncoder, rules_version: int
) -> dict[str, Any]:
    """Writes NAME.tokens and NAME.lengths, and last NAME.done, unless they are there and intact."""
    tokenizer, dtype = encoder.tokenizer, storage_type(encoder.tokenizer)
    if (stored := cache.get(f"{name}.done")) and cache.get(f"{name}.lengths"):
        done = dict(json.loads(stored))
        if cache.is_intact(f"{name}.tokens", done["tokens"] * dtype.itemsize, done["checksums"]):
            return done

    held_out: list[Record] = []
    lengths: list[np.ndarray] = []
    overlapping = 0

    def training() -> Iterator[Record]:
        nonlocal overlapping
        for record, held in part.rule.split(part.shard):
            if not held:
                kept = part.overlap.without(record)
                overlapping += kept is not record
                if kept:
                    yield kept
            elif not part.rule.hashes or len(held_out) < 10 * holdout.MOST_SOURCES:
                held_out.append(record)

    def record_tokens() -> Iterator[np.ndarray]:
        for chunk in sources.gather(training(), CHUNK_CHARACTERS, size_of):
            encoded = encoder(chunk)
            lengths.append(encoded.lengths.astype(np.int32))
            yield encoded.tokens

    def document_tokens() -> Iterator[np.ndarray]:
        texts = (text for (text,) in training())
        whole = token_stream.encode_document(tokenizer, texts)
        total = 0
        for ids in whole if rules_version > 1 else map(tokenizer.encode, texts):
            total += len(ids)
            yield np.array(ids, dtype)
        if total:
            lengths.append(np.array([[total + 1]], np.int64))
            yield np.array([tokenizer.end], dtype)

    tokens = document_tokens() if part.shard.running else record_tokens()
    checksums = cache.put_large(f"{name}.tokens", (ids.view(np.uint8).data for ids in tokens))
    table, buffer = np.concatenate(lengths or [np.zeros((0, 1), int)]), io.BytesIO()
    np.save(buffer, table)
    cache.put(f"{name}.lengths", buffer.getvalue())

    if part.shard.running and held_out:
        held_out = [("".join(text for (text,) in held_out),)]
    done = {"tokens": int(table.sum()), "records": len(table), "checksums": checksums}
    done |= {"held_out": held_out, "overlapping": overlapping}
    cache.put(f"{name}.done", json.dumps(done, ensure_ascii=False).encode())
    return done


def unseen_documents(
    cache: Cache, host: tuple[int, int], parts: Sequence[Part], held_out: Sequence[list[Record]]
) -> list[Record]:
    """The distinct held-out documents, without long lines that the training text repeats.

    A text file often has one document on each line, and its copies could be anywhere.
    """
    running = (x for part, x in zip(parts, held_out, strict=True) if part.shard.running)
    lines = (line for records in running for (text,) in records for line in text.split("\n"))
    long_lines = {line for line in lines if len(line) >= LONG_PASSAGE}
    stamp = digest(sorted(long_lines))

    def repeated_in(part: Part) -> list[str]:
        def search() -> list[str]:
            texts = (text for (text,) in part.training_records())
            return sorted({line for t in texts for line in long_lines.intersection(t.split("\n"))})

        return list(cache.memoise(f"{digest(part.stamp, stamp)}.repeats", search))

    searched = parts if long_lines else []
    seen = set(itertools.chain.from_iterable(each(host, searched, repeated_in)))
    documents: dict[int, Record] = {}
    for part, records in zip(parts, held_out, strict=True):
        for (text,) in records:
            if part.shard.running:
                text = "\n".join(line for line in text.split("\n") if line not in seen)
            if text.strip():
                documents.setdefault(holdout.source_hash((text,)), (text,))
    if seen and not documents:
        log.warning("All of the held-out text repeats the training text. Give data.valid.")
    return list(documents.values())
