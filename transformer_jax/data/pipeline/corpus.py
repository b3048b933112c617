"""Tokenises each corpus once, shard by shard, into a cache.

A shard's survey is cached under its files' stamp, so a restart reads no text. The tokenizer and the
tokens are cached under digests of the content, so moving the files keeps them valid, and editing
the files does not.
"""

import dataclasses
import functools
import itertools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from transformer_jax.data.config import DataConfig, ResolvedCorpus
from transformer_jax.data.formats import references, sources, synthetic
from transformer_jax.data.formats.sources import Shard
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.cache import Cache
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import draws, holdout, mixture, token_stream, unknown_characters
from transformer_jax.data.pipeline.holdout import Holdout
from transformer_jax.data.pipeline.overlap import overlaps
from transformer_jax.data.pipeline.parts import (
    Part,
    each,
    held_out_records,
    tokenised,
    unseen_documents,
)
from transformer_jax.data.pipeline.store import FileStore
from transformer_jax.data.pipeline.survey import DataSize, Survey, size_of, survey
from transformer_jax.data.pipeline.token_stream import RecordEncoder, storage_type
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.utils import logs
from transformer_jax.utils.storage import Folder, cache_home

log = logging.getLogger(__name__)

T = TypeVar("T")
VERSION = 2
"""The version of the cache. Raise it when reading or tokenising gives a different result."""
SAMPLE_CHARACTERS = 20_000_000
SAMPLE_SHARDS = 16
MEASURED_CHARACTERS = 200_000
TOKEN_BYTES = 4.2
"""About the UTF-8 bytes of a subword, in any script."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    config: ResolvedCorpus
    tokenizer: Tokenizer
    train: FileStore
    examples: int
    """The records in `train`. A corpus that is only scored has none."""
    valid: list[Record]
    fingerprint: str
    """A digest of the training text, which does not depend on its path or format."""
    records: Callable[[], Iterator[Record]]
    """Reads the text of `train` again."""


class _Surveyed(NamedTuple):
    """A corpus before it is tokenised."""

    config: ResolvedCorpus
    parts: list[Part]
    valid: list[Record]
    """The validation records, if they have files of their own."""

    @property
    def characters(self) -> int:
        return sum(part.survey.characters for part in self.parts)


def prepare(
    config: DataConfig,
    fields: Sequence[str],
    tokenizer: Tokenizer | None = None,
    host: tuple[int, int] = (0, 1),
    encoder_for: Callable[[Tokenizer], RecordEncoder] = RecordEncoder,
    rules_version: int = holdout.VERSION,
    model_ids: int | None = None,
    translations: bool = False,
) -> list[Corpus]:
    """Splits and tokenises each corpus of the training data, or finds the result in the cache.

    `host` is this process's index and the number of processes, which share the work. `model_ids` is
    the size of a pretrained model's embedding table, whose unused rows go to characters that its
    tokenizer lacks. `translations` are pairs that may have further references, and be reversed.
    """
    cache = _cache(config)
    steps = _Steps(cache, host, tuple(fields), rules_version, translations)
    configs = mixture.corpora_of(config)
    if tokenizer is None and config.tokenizer:
        tokenizer = Tokenizer.load(config.tokenizer)
    corpora = list(map(steps.surveyed, configs))
    if len(corpora) > 1 or (translations and configs[0].both_directions):
        corpora = steps.without_overlap(corpora)

    if tokenizer is None:
        tokenizer = steps.learned_tokenizer(config, [corpus for corpus in corpora if corpus.parts])
    elif rules_version > 1:
        tokenizer = tokenizer.as_published()
    free_ids = (model_ids or 0) - tokenizer.size
    if free_ids > 0 and rules_version > 1 and tokenizer.can_gain_characters:
        parts = [part for corpus in corpora for part in corpus.parts]
        counts = sum(each(host, parts, functools.partial(_characters, cache)), Counter[str]())
        tokenizer = unknown_characters.with_commonest(tokenizer, counts, free_ids)
    encoder = encoder_for(tokenizer)
    return [steps.tokenised(corpus, encoder) for corpus in corpora]


@logs.only_errors("transformer_jax.data.formats")  # `prepare` reads the same files.
def measure(
    config: DataConfig, fields: Sequence[str], host: tuple[int, int], translations: bool
) -> DataSize:
    """Estimates the size of the training data from its survey and its first records."""
    steps = _Steps(_cache(config), host, tuple(fields), holdout.VERSION, translations)
    tokens, characters, alphabet = 0.0, 0, set[str]()
    for corpus in (corpus for corpus in mixture.corpora_of(config) if corpus.train):
        with corpus.naming_errors():
            shards = steps.shards(corpus)
            size = sum(x.characters for x in steps.surveys(corpus, shards))
        records = itertools.chain.from_iterable(shard.records() for shard in shards)
        first = next(sources.gather(records, MEASURED_CHARACTERS, size_of), [])
        sides = ["".join(side)[:MEASURED_CHARACTERS] for side in zip(*first, strict=True)]
        read = "".join(sides[-1:] if translations and not corpus.both_directions else sides)
        counted = len(read) if config.units == "characters" else len(read.encode()) / TOKEN_BYTES
        tokens += size * counted / max(sum(map(len, sides)), 1) * (1 + corpus.copying)
        characters += size
        alphabet.update(*sides)
    return DataSize(max(tokens, 1), characters, len(alphabet))


def _cache(config: DataConfig) -> Cache:
    return Cache(Folder(f"{config.cache or cache_home() / 'data'}/{VERSION}"))


@dataclasses.dataclass(frozen=True)
class _Steps:
    """The steps of `prepare`, with what they all need."""

    cache: Cache
    host: tuple[int, int]
    fields: tuple[str, ...]
    rules_version: int
    translations: bool

    def surveyed(self, config: ResolvedCorpus) -> _Surveyed:
        with config.naming_errors():
            shards = self.shards(config)
            valid = []
            if config.valid and self.translations:
                valid = references.read_all(config.valid, config)
            elif config.valid:
                valid = sources.read_all(config.valid, config, self.fields)
            return _Surveyed(config, self._parts(config, shards) if shards else [], valid)

    def shards(self, config: ResolvedCorpus) -> list[Shard]:
        reading = references.with_first_only(config) if self.translations else config
        return sources.open_shards(config.train, reading, self.fields) if config.train else []

    def surveys(self, config: ResolvedCorpus, shards: list[Shard]) -> list[Survey]:
        spec, version = config.training_path, self.rules_version
        source_hash = holdout.hash_for(self.fields, version)

        def surveyed(shard: Shard) -> Survey:
            compute = functools.partial(survey, shard, source_hash, spec != "synthetic")
            return Survey(*self.cache.memoise(f"{digest(shard.stamp, version)}.survey", compute))

        return each(self.host, shards, surveyed)

    def _parts(self, config: ResolvedCorpus, shards: list[Shard]) -> list[Part]:
        spec, version, surveys = (
            config.training_path,
            self.rules_version,
            self.surveys(config, shards),
        )
        sources.report_size(spec, sum(s.records for s in surveys), sum(s.skipped for s in surveys))
        rules = [Holdout()] * len(shards)
        if config.holdout and not config.valid:
            share = synthetic.HOLDOUT if spec == "synthetic" else config.holdout
            rules = holdout.choose(surveys, self.fields, share, version)
        return list(map(Part, shards, surveys, rules))

    def without_overlap(self, corpora: list[_Surveyed]) -> list[_Surveyed]:
        """The corpora, none of which trains on text that any is validated on."""
        validation = []
        for config, parts, valid in corpora:
            held = each(self.host, parts, functools.partial(held_out_records, self.cache))
            records = valid or list(itertools.chain.from_iterable(held))
            validation.append(records if mixture.is_kept_from_training(config) else [])
        held_out = [n for n, corpus in enumerate(corpora) if not corpus.valid]
        found = overlaps(validation, self.fields, self.translations, held_out)
        return [
            corpus._replace(parts=[part._replace(overlap=overlap) for part in corpus.parts])
            for corpus, overlap in zip(corpora, found, strict=True)
        ]

    def learned_tokenizer(self, config: DataConfig, corpora: list[_Surveyed]) -> Tokenizer:
        """Learns one tokenizer from a sample of each corpus, which counts by its weight."""
        weights, sizes = [x.config.weight for x in corpora], [x.characters for x in corpora]
        for_copying = bool(self.translations and config.copying)

        def learn() -> str:
            if all(corpus.config.train == "synthetic" for corpus in corpora):
                return bpe.describe(synthetic.alphabet(config.vocabulary), [], prefix_space=False)
            shares = draws.shares(weights, sizes)
            samples = [
                _sample(corpus, self.fields, max(round(share * SAMPLE_CHARACTERS), 1))
                for corpus, share in zip(corpora, shares, strict=True)
            ]
            texts = bpe.Mixture(samples, shares)
            return learn_from(texts, config, sum(sizes), len(self.fields) > 1, for_copying)

        stamps = [[part.stamp for part in corpus.parts] for corpus in corpora]
        name = digest(stamps, weights, self.fields, config.units, config.vocabulary, for_copying)
        return Tokenizer(self.cache.memoise(f"{name}.tokenizer", learn))

    def tokenised(self, corpus: _Surveyed, encoder: RecordEncoder) -> Corpus:
        (config, parts, valid), cache, version = corpus, self.cache, self.rules_version
        encoding = encoder.stamp
        names = {part.stamp: digest(part.stamp, encoding, version) for part in parts}
        done = each(
            self.host, parts, lambda p: tokenised(cache, names[p.stamp], p, encoder, version)
        )
        examples = sum(shard["records"] for shard in done)
        mixture.report_overlap(config, sum(shard["overlapping"] for shard in done), examples)
        if not valid:
            held_out = [[tuple(record) for record in shard["held_out"]] for shard in done]
            valid = list(itertools.chain.from_iterable(held_out))
            if self.fields == sources.DOCUMENTS and version > 1:
                valid = unseen_documents(cache, self.host, parts, held_out) or valid
        sizes = [(names[p.stamp], shard["tokens"]) for p, shard in zip(parts, done, strict=True)]
        return Corpus(
            config,
            encoder.tokenizer,
            FileStore(cache, sizes, storage_type(encoder.tokenizer)),
            examples,
            valid,
            digest([part.survey.digest for part in parts]),
            lambda: itertools.chain.from_iterable(part.training_records() for part in parts),
        )


def _characters(cache: Cache, part: Part) -> Counter[str]:
    count = functools.partial(unknown_characters.count_characters, part.training_records())
    return Counter(cache.memoise(f"{part.stamp}.characters", count))


def _sample(corpus: _Surveyed, fields: Sequence[str], characters: int) -> Iterator[str]:
    """An even sample of a corpus's training text, of roughly this many characters."""
    parts = corpus.parts
    enough = max(SAMPLE_SHARDS, len(parts) * characters // corpus.characters)
    chosen = parts[:: max(len(parts) // enough, 1)]
    stride = max(sum(part.survey.characters for part in chosen) // characters, 1)
    for text in (text for p in chosen for record in p.training_records(stride) for text in record):
        if fields == sources.CONVERSATIONS:
            yield from (f"{turn['role']}\n{turn['content']}" for turn in json.loads(text))
        elif len(text) > token_stream.LONG_TEXT:
            yield from itertools.islice(token_stream.chunks([text]), 0, None, stride)
        else:
            yield text


def learn_from_corpora(
    corpora: Sequence[mixture.Splits[T]], texts: Callable[[T], Sequence[str]], config: DataConfig
) -> Tokenizer:
    """Learns a tokenizer from the training examples of corpora in memory, by their weights."""
    samples = [[text for example in x.train for text in texts(example)] for x in corpora]
    sizes = [sum(map(len, sample)) for sample in samples]
    shares = draws.shares([corpus.config.weight for corpus in corpora], sizes)
    return Tokenizer(learn_from(bpe.Mixture(samples, shares), config, sum(sizes)))


def learn_from(
    texts: bpe.Texts,
    config: DataConfig,
    characters: int,
    prefix_space: bool = False,
    for_copying: bool = False,
) -> str:
    """Learns a `tokenizer.json` from texts. `characters` is the size of the whole corpus."""
    log.info("Learning a vocabulary of %s.", config.units)
    if config.units == "characters":
        return bpe.learn_characters(texts, config.vocabulary)
    return bpe.learn_subwords(
        texts, config.vocabulary, characters, prefix_space=prefix_space, for_copying=for_copying
    )
