"""Tokenises a corpus once, shard by shard, into a cache.

A shard's survey is cached under its files' stamp, so a restart reads no text. The tokenizer and the
tokens are cached under digests of the content, so moving the files keeps them valid, and editing
the files does not.
"""

import dataclasses
import functools
import io
import itertools
import json
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources, synthetic
from transformer_jax.data.formats.sources import Shard
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.cache import Cache
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import holdout, token_stream, unknown_characters
from transformer_jax.data.pipeline.holdout import Holdout
from transformer_jax.data.pipeline.store import FileStore
from transformer_jax.data.pipeline.survey import CHUNK_CHARACTERS, Survey, size_of, survey
from transformer_jax.data.pipeline.token_stream import RecordEncoder, storage_type
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.utils.storage import Folder, cache_home

log = logging.getLogger(__name__)

T = TypeVar("T")
VERSION = 2
"""The version of the cache. Raise it when reading or tokenising gives a different result."""
SAMPLE_CHARACTERS = 20_000_000
SAMPLE_SHARDS = 16
LONG_LINE = 50
"""A line of this many characters seldom recurs by chance, so a second one is a copy."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: FileStore
    examples: int
    valid: list[Record]
    fingerprint: str
    """A digest of the training text, which does not depend on its path or format."""


class _Part(NamedTuple):
    """A shard, with what is known of it before it is tokenised."""

    shard: Shard
    survey: Survey
    rule: Holdout

    @property
    def stamp(self) -> str:
        return digest(self.survey.digest, self.rule.stamp)

    def training_records(self) -> Iterator[Record]:
        return (record for record, held in self.rule.split(self.shard) if not held)


def prepare(
    config: DataConfig,
    fields: Sequence[str],
    tokenizer: Tokenizer | None = None,
    host: tuple[int, int] = (0, 1),
    encoder_for: Callable[[Tokenizer], RecordEncoder] = RecordEncoder,
    rules_version: int = holdout.VERSION,
    model_ids: int | None = None,
) -> Corpus:
    """Splits and tokenises the training data, or finds the result in the cache.

    `host` is this process's index and the number of processes, which share the work. `model_ids` is
    the size of a pretrained model's embedding table, whose unused rows go to characters that its
    tokenizer lacks.
    """
    spec = config.training_path
    shards = sources.open_shards(spec, config, fields)
    valid = sources.read_all(config.valid, config, fields) if config.valid else []
    if tokenizer is None and config.tokenizer:
        tokenizer = Tokenizer.load(config.tokenizer)
    if tokenizer and rules_version > 1:
        tokenizer = tokenizer.as_published()
    cache = Cache(Folder(f"{config.cache or cache_home() / 'data'}/{VERSION}"))

    def surveyed(shard: Shard) -> Survey:
        source_hash = holdout.hash_for(fields, rules_version)
        name = f"{digest(shard.stamp, rules_version)}.survey"
        return Survey(*cache.memoise(name, lambda: survey(shard, source_hash, spec != "synthetic")))

    surveys = _each(host, shards, surveyed)
    sources.report_size(spec, sum(s.records for s in surveys), sum(s.skipped for s in surveys))
    share = synthetic.HOLDOUT if spec == "synthetic" else config.holdout
    rules = (
        [Holdout()] * len(shards)
        if valid
        else holdout.choose(surveys, fields, share, rules_version)
    )
    parts = list(map(_Part, shards, surveys, rules))

    if tokenizer is None:
        name = digest([part.stamp for part in parts], fields, config.units, config.vocabulary)
        learned = cache.memoise(f"{name}.tokenizer", lambda: _learn(config, fields, parts))
        tokenizer = Tokenizer(learned)
    free_ids = (model_ids or 0) - tokenizer.size
    if free_ids > 0 and rules_version > 1 and tokenizer.can_gain_characters:
        counts = sum(_each(host, parts, functools.partial(_characters, cache)), Counter[str]())
        tokenizer = unknown_characters.with_commonest(tokenizer, counts, free_ids)
    encoder = encoder_for(tokenizer)
    encoding = encoder.stamp
    names = {part.stamp: digest(part.stamp, encoding, rules_version) for part in parts}
    done = _each(
        host, parts, lambda p: _tokenised(cache, names[p.stamp], p, encoder, rules_version)
    )

    if not valid:
        held_out = [[tuple(record) for record in shard["held_out"]] for shard in done]
        valid = list(itertools.chain.from_iterable(held_out))
        if fields == sources.DOCUMENTS and rules_version > 1:
            valid = _unseen_documents(cache, host, parts, held_out) or valid
    sizes = [(names[part.stamp], shard["tokens"]) for part, shard in zip(parts, done, strict=True)]
    return Corpus(
        encoder.tokenizer,
        FileStore(cache, sizes, storage_type(encoder.tokenizer)),
        sum(shard["records"] for shard in done),
        valid,
        digest([s.digest for s in surveys]),
    )


def _each(host: tuple[int, int], items: Sequence[T], work: Callable[[T], Any]) -> list[Any]:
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


def _characters(cache: Cache, part: _Part) -> Counter[str]:
    count = functools.partial(unknown_characters.count_characters, part.training_records())
    return Counter(cache.memoise(f"{part.stamp}.characters", count))


def _learn(config: DataConfig, fields: Sequence[str], parts: Sequence[_Part]) -> str:
    """Learns a tokenizer from an even sample of the training text, without held-out text."""
    if config.train == "synthetic":
        return bpe.describe(synthetic.alphabet(config.vocabulary), [], prefix_space=False)
    characters = sum(part.survey.characters for part in parts)
    enough = max(SAMPLE_SHARDS, len(parts) * SAMPLE_CHARACTERS // characters)
    chosen = parts[:: max(len(parts) // enough, 1)]
    stride = max(sum(part.survey.characters for part in chosen) // SAMPLE_CHARACTERS, 1)

    def sample(part: _Part) -> Iterator[str]:
        if part.rule.after is None:  # Records that are passed over need no hash.
            spaced = itertools.islice(part.shard.records(), 0, None, stride)
            records: Iterable[Record] = itertools.filterfalse(part.rule.holds, spaced)
        else:
            records = itertools.islice(part.training_records(), 0, None, stride)
        for text in itertools.chain.from_iterable(records):
            if fields == sources.CONVERSATIONS:
                yield from (f"{turn['role']}\n{turn['content']}" for turn in json.loads(text))
            elif len(text) > token_stream.LONG_TEXT:
                yield from itertools.islice(token_stream.chunks([text]), 0, None, stride)
            else:
                yield text

    texts = itertools.chain.from_iterable(map(sample, chosen))
    return learn_from(texts, config, characters, prefix_space=len(fields) > 1)


def learn_from(
    texts: Iterable[str], config: DataConfig, characters: int, prefix_space: bool = False
) -> str:
    """Learns a `tokenizer.json` from texts. `characters` is the size of the whole corpus."""
    log.info("Learning a vocabulary of %s.", config.units)
    if config.units == "characters":
        return bpe.learn_characters(texts, config.vocabulary)
    return bpe.learn_subwords(texts, config.vocabulary, characters, prefix_space=prefix_space)


def _tokenised(
    cache: Cache, name: str, part: _Part, encoder: RecordEncoder, rules_version: int
) -> dict[str, Any]:
    """Writes NAME.tokens and NAME.lengths, and last NAME.done, unless they are there and intact."""
    tokenizer, dtype = encoder.tokenizer, storage_type(encoder.tokenizer)
    if (stored := cache.get(f"{name}.done")) and cache.get(f"{name}.lengths"):
        done = dict(json.loads(stored))
        if cache.is_intact(f"{name}.tokens", done["tokens"] * dtype.itemsize, done["checksums"]):
            return done

    held_out: list[Record] = []
    lengths: list[np.ndarray] = []

    def training() -> Iterator[Record]:
        for record, held in part.rule.split(part.shard):
            if not held:
                yield record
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
    done["held_out"] = held_out
    cache.put(f"{name}.done", json.dumps(done, ensure_ascii=False).encode())
    return done


def _unseen_documents(
    cache: Cache, host: tuple[int, int], parts: Sequence[_Part], held_out: Sequence[list[Record]]
) -> list[Record]:
    """The distinct held-out documents, without long lines that the training text repeats.

    A text file often has one document on each line, and its copies could be anywhere.
    """
    running = [
        (part, records) for part, records in zip(parts, held_out, strict=True) if part.shard.running
    ]
    lines = (line for _, records in running for (text,) in records for line in text.split("\n"))
    long_lines = {line for line in lines if len(line) >= LONG_LINE}
    stamp = digest(sorted(long_lines))

    def repeated_in(part: _Part) -> list[str]:
        def search() -> list[str]:
            texts = (text for (text,) in part.training_records())
            return sorted({line for t in texts for line in long_lines.intersection(t.split("\n"))})

        return list(cache.memoise(f"{digest(part.stamp, stamp)}.repeats", search))

    searched = [part for part, _ in running] if long_lines else []
    seen = set(itertools.chain.from_iterable(_each(host, searched, repeated_in)))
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
