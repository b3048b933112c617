"""Tokenises a corpus once, shard by shard, into a cache.

A survey of each shard is filed under the shard's stamp, so a restart reads no text. The tokenizer
and the tokens are filed under digests of the content, so they outlive a move and never a change.
"""

import array
import dataclasses
import hashlib
import io
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from transformer_jax.data import bpe, holdout, sources, synthetic
from transformer_jax.data.config import DataConfig
from transformer_jax.data.files import digest
from transformer_jax.data.holdout import Holdout
from transformer_jax.data.sources import Shard
from transformer_jax.data.store import FileStore, storage_type
from transformer_jax.data.tables import Record
from transformer_jax.data.tokenizer import Tokenizer
from transformer_jax.storage import Folder, cache_home

log = logging.getLogger(__name__)

VERSION = 1
"""Of the cache's contents. Raise it when reading or tokenising gives another result."""
SAMPLE_CHARACTERS = 20_000_000
SAMPLE_SHARDS = 16
CHUNK_CHARACTERS = 500_000


@dataclasses.dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: FileStore
    examples: int
    valid: list[Record]
    fingerprint: str
    """Of the training text, wherever and however it is stored."""


def prepare(
    config: DataConfig,
    fields: Sequence[str],
    tokenizer: Tokenizer | None = None,
    host: tuple[int, int] = (0, 1),
    adapt: Callable[[Tokenizer], Tokenizer] = lambda tokenizer: tokenizer,
) -> Corpus:
    """`host` is this process's index and the number of processes, which share the work."""
    place = config.training_place
    shards = sources.open_shards(place, config, fields)
    valid = sources.read_all(config.valid, config, fields) if config.valid else []
    if tokenizer is None and config.tokenizer:
        tokenizer = Tokenizer.load(config.tokenizer)
    cache = Folder(f"{config.cache or cache_home() / 'data'}/{VERSION}")

    surveys = _each(host, len(shards), lambda i: _survey(cache, shards[i]))
    column = {key: [survey[key] for survey in surveys] for key in _EMPTY_SURVEY}
    sources.report_size(place, sum(column["records"]), sum(column["skipped"]))
    share = synthetic.HOLDOUT if place == "synthetic" else config.holdout
    if valid:
        rules = [Holdout()] * len(shards)
    elif fields == sources.DOCUMENTS:
        rules = holdout.by_tail(column["characters"], share)
    else:
        rules = holdout.by_source(column["lowest"], sum(column["records"]), share)
    contents = [
        digest(content, rule.below, rule.after)
        for content, rule in zip(column["digest"], rules, strict=True)
    ]

    if tokenizer is None:
        name = digest(contents, config.units, config.vocabulary) + ".tokenizer"
        if not cache.has(name):
            prefix_space = fields != sources.DOCUMENTS
            cache.write(name, _learn(config, shards, rules, column["characters"], prefix_space))
        tokenizer = Tokenizer(cache.read(name).decode())
    tokenizer = adapt(tokenizer)
    vocabulary = digest(tokenizer.description, tokenizer.end)
    names = [digest(content, vocabulary) for content in contents]
    done = _each(
        host, len(shards), lambda i: _tokenise(cache, names[i], shards[i], rules[i], tokenizer)
    )

    fingerprint = digest(column["digest"])
    valid = valid or [tuple(record) for shard in done for record in shard["held_out"]]
    sizes = [(name, shard["tokens"]) for name, shard in zip(names, done, strict=True)]
    store = FileStore(cache, sizes, storage_type(tokenizer))
    return Corpus(tokenizer, store, sum(shard["records"] for shard in done), valid, fingerprint)


def _each(host: tuple[int, int], count: int, work: Callable[[int], Any]) -> list[Any]:
    """Each host starts at its own shard, and skips what the others have finished by then."""
    order = np.roll(np.arange(count), -(count * host[0] // host[1])).tolist()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        results = dict(zip(order, pool.map(work, order), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [results[index] for index in range(count)]


_EMPTY_SURVEY: dict[str, Any] = dict.fromkeys(
    ("digest", "lowest", "records", "skipped", "characters"), 0
)


def _survey(cache: Folder, shard: Shard) -> dict[str, Any]:
    name = f"{shard.stamp}.survey"
    if cache.has(name):
        return dict(cache.read_json(name))
    survey = dict(_EMPTY_SURVEY)
    content, hashes = hashlib.sha256(bytes([shard.running])), array.array("q")
    for record in shard.read():
        if not shard.usable(record):
            survey["skipped"] += 1
            continue
        survey["records"] += any(text.strip() for text in record)
        survey["characters"] += sum(map(len, record))
        # The bytes FE and FF never occur in UTF-8, so the separators are unambiguous.
        content.update(b"\xfe".join(text.encode() for text in record) + b"\xff")
        if len(record) > 1:
            hashes.append(holdout.source_hash(record))
    survey["digest"] = content.hexdigest()
    survey["lowest"] = np.unique(hashes)[: holdout.MOST_SOURCES + 1].tolist()
    cache.write_json(name, survey)
    return survey


def _learn(
    config: DataConfig,
    shards: Sequence[Shard],
    rules: Sequence[Holdout],
    characters: Sequence[int],
    prefix_space: bool,
) -> str:
    """A tokenizer from an even sample of the training text. Held-out text is no part of it."""
    if config.train == "synthetic":
        return bpe.describe(synthetic.alphabet(config.vocabulary), [], prefix_space=False)
    enough = max(SAMPLE_SHARDS, len(shards) * SAMPLE_CHARACTERS // sum(characters))
    chosen = range(0, len(shards), max(len(shards) // enough, 1))
    stride = max(sum(characters[i] for i in chosen) // SAMPLE_CHARACTERS, 1)
    records = (record for i in chosen for record, held in rules[i].split(shards[i]) if not held)
    texts = (text for record in itertools.islice(records, 0, None, stride) for text in record)
    return learn_from(texts, config, sum(characters), prefix_space)


def learn_from(
    texts: Iterable[str], config: DataConfig, characters: int, prefix_space: bool = False
) -> str:
    """The text of a `tokenizer.json`. `characters` is the size of the whole corpus."""
    log.info("Learning a vocabulary of %s.", config.units)
    if config.units == "characters":
        return bpe.learn_characters(texts, config.vocabulary)
    return bpe.learn_subwords(texts, config.vocabulary, characters, prefix_space=prefix_space)


def _tokenise(
    cache: Folder, name: str, shard: Shard, rule: Holdout, tokenizer: Tokenizer
) -> dict[str, Any]:
    """Writes NAME.tokens and NAME.lengths, and last NAME.done, which vouches for both."""
    if all(cache.has(f"{name}.{part}") for part in ("done", "tokens", "lengths")):
        return dict(cache.read_json(f"{name}.done"))
    held_out: list[Record] = []

    def training() -> Iterator[Record]:
        for record, held in rule.split(shard):
            if not held:
                yield record
            elif rule.below is None or len(held_out) < 10 * holdout.MOST_SOURCES:
                held_out.append(record)

    dtype, parts = storage_type(tokenizer), []
    end = [] if shard.running else [tokenizer.end]
    with cache.create(f"{name}.tokens") as file:
        for chunk in sources.gather(training(), CHUNK_CHARACTERS, lambda r: sum(map(len, r))):
            texts = tokenizer.encode_batch([text for record in chunk for text in record])
            flat = itertools.chain.from_iterable(ids + end if end else ids for ids in texts)
            file.write(np.fromiter(flat, dtype).tobytes())
            parts.append(np.reshape([len(ids) + len(end) for ids in texts], (len(chunk), -1)))
        if shard.running and parts:
            file.write(np.array([tokenizer.end], dtype).tobytes())
            parts = [np.array([[sum(part.sum() for part in parts) + 1]])]
    lengths, buffer = np.concatenate(parts or [np.zeros((0, 1), int)]), io.BytesIO()
    np.save(buffer, lengths.astype(np.int64 if shard.running else np.int32))
    cache.write(f"{name}.lengths", buffer.getvalue())

    if shard.running and held_out:
        held_out = [("".join(text for (text,) in held_out),)]
    done = {"tokens": int(lengths.sum()), "records": len(lengths), "held_out": held_out}
    cache.write_json(f"{name}.done", done)
    return done
