"""The base of the tasks that predict tokens, from a corpus that may be larger than memory."""

import abc
import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig, ResolvedCorpus
from transformer_jax.data.formats import references, sources, synthetic
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import holdout
from transformer_jax.data.pipeline.batches import Batches, BatchSize
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.corpus import measure as measure_corpora
from transformer_jax.data.pipeline.corpus import prepare as prepare_corpora
from transformer_jax.data.pipeline.store import MemoryStore, Numbers
from transformer_jax.data.pipeline.survey import DataSize
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware import process
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key, fold
from transformer_jax.models.cost import Work
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.models.recurrent import RecurrentEncoderDecoder
from transformer_jax.models.text import EncoderDecoder, LanguageModel, check_ids
from transformer_jax.tasks.base import (
    Batch,
    Loss,
    Samples,
    Scores,
    Setup,
    Task,
    TaskAssets,
    TrainingData,
)
from transformer_jax.tasks.loss import token_loss
from transformer_jax.tasks.r_drop import r_drop_loss
from transformer_jax.tasks.text.batching import Batching, with_fitted_context

log = logging.getLogger(__name__)

TextModel = TypeVar(
    "TextModel", bound=LanguageModel | EncoderDecoder | RecurrentEncoderDecoder | TextEncoder
)


class CorpusTask(Task[TextModel]):
    """It learns a tokenizer, caches the tokenised corpus, and has a cross-entropy on tokens."""

    fields: ClassVar[tuple[str, ...]]
    """The names of the texts in a record, such as source and target."""
    translates: ClassVar[bool] = False
    """Whether records are pairs that may have further references, and be read in reverse."""
    weighs = "tokens"

    @property
    @abc.abstractmethod
    def batching(self) -> Batching:
        """How this task's records become batches."""

    @abc.abstractmethod
    def hidden(self, model: TextModel, batch: Batch, dropout_key: Key) -> Vectors:
        """The model's final hidden states, from which the batch's targets are predicted."""

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        for config in setup.data.each_corpus():
            if config.test:  # Report a bad test file now, rather than after training.
                with config.naming_errors():
                    cls.open_scored(config.test, config)
        version = holdout.version_of(known.facts if known else None)

        def encoder(tokenizer: Tokenizer) -> RecordEncoder:
            adapted = cls.adapt(tokenizer).with_special_tokens(cls.added_tokens(setup))
            return cls.encoder_for(adapted, version)(adapted)

        corpora = prepare_corpora(
            setup.data,
            cls.fields,
            known.tokenizer if known else None,
            process.host(),
            encoder,
            version,
            setup.model.vocabulary if setup.model.pretrained else None,
            cls.translates,
        )
        trained, tokenizer = [corpus for corpus in corpora if corpus.examples], corpora[0].tokenizer
        check_vocabulary(setup, tokenizer)
        facts = cls.learn(trained, known.facts if known else {}) | {holdout.VERSION_FACT: version}
        task = cls(setup, TaskAssets(tokenizer, facts))
        if setup.model.max_context and len(lengths := task._required_lengths(corpora)):
            task = cls(with_fitted_context(setup, lengths), task.assets)
        batches = task.batching.training(trained, size, seed)
        data = training_data(
            batches, tokenizer, [(x.config, x.fingerprint, x.valid) for x in corpora]
        )
        tokens = sum(corpus.train.total for corpus in trained)
        log.info(
            "%s tokens to train on, with a vocabulary of %s; %s example(s) to validate on.",
            *(f"{n:,}" for n in (tokens, tokenizer.size, len(data.valid))),
        )
        return task, data

    @classmethod
    def measure(cls, setup: Setup) -> DataSize | None:
        return measure_corpora(setup.data, cls.fields, process.host(), cls.translates)

    def _required_lengths(self, corpora: Sequence[Corpus]) -> Numbers:
        """The context that each training and validation record needs, if records are read whole."""
        required = self.batching.required_lengths
        lengths = [required(x.train, x.config) for x in corpora if x.examples]
        if len(lengths[0]):
            lengths += [required(self.store(x.valid), x.config) for x in corpora if x.valid]
        return np.concatenate(lengths)

    @classmethod
    def added_tokens(cls, setup: Setup) -> list[str]:
        """The special tokens that this data needs, and that a new model's vocabulary gains."""
        return []

    @classmethod
    def encoder_for(cls, tokenizer: Tokenizer, rules_version: int) -> type[RecordEncoder]:
        """The class that turns a record into tokens."""
        return RecordEncoder

    @property
    def encoder(self) -> type[RecordEncoder]:
        return self.encoder_for(self.tokenizer, holdout.version_of(self.facts))

    def store(self, examples: Sequence[Record]) -> MemoryStore:
        """Tokenises a validation or test split in memory."""
        records = [example[: len(self.fields)] for example in examples]  # The first reference.
        store = MemoryStore(records, self.tokenizer, self.encoder)
        check_ids(store.tokens, self.vocabulary)
        return store

    @classmethod
    def learn(cls, corpora: Sequence[Corpus], facts: dict[str, Any]) -> dict[str, Any]:
        """The task's facts, given those of the model that it starts from."""
        return {}

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task = cls(setup, TaskAssets(cls.adapt(stand_in_tokenizer(setup)), {}))
        return task, task.batching.shapes(size)

    def as_row(self, example: Record) -> dict[str, Any]:
        return dict(zip(self.fields, example, strict=True))

    def read(self, spec: str, config: DataConfig) -> list[Record]:
        return sources.read_shards(spec, self.open_scored(spec, config))

    @classmethod
    def open_scored(cls, spec: str, config: DataConfig) -> list[sources.Shard]:
        if cls.translates:
            return references.open_shards(spec, config)
        return sources.open_shards(spec, config, cls.fields)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        return self.batching.evaluation(self.store(examples), size)

    @property
    def has_r_drop(self) -> bool:
        return bool(self.setup.model.r_drop and self.setup.model.dropout)

    def with_r_drop(self, work: Work) -> Work:
        """A step's work, given that of reading its batch once."""
        return dataclasses.replace(work, passes=work.passes * 2) if self.has_r_drop else work

    def loss(
        self, model: TextModel, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        check_ids(batch["targets"], model.vocabulary)
        hidden = self.hidden(model, batch, dropout_key)
        targets, weights = batch["targets"], batch["weights"]
        if self.has_r_drop and dropout_key is not None:
            again = self.hidden(model, batch, fold(dropout_key, 2**20))
            logits = model.output_layer(hidden).logits(), model.output_layer(again).logits()
            return r_drop_loss(logits, targets, weights, label_smoothing, self.setup.model.r_drop)
        return token_loss(model.output_layer(hidden), targets, weights, label_smoothing)

    def assess(
        self, model: TextModel, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, Samples]:
        return {"perplexity": math.exp(min(loss, 700))}, []  # A float overflows soon after 700.


def check_vocabulary(setup: Setup, tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer with ids for which the model has no vectors."""
    rows = setup.model.vocabulary or tokenizer.size
    if rows < tokenizer.size and setup.model.pretrained:
        raise UserError(
            f"The tokenizer of {setup.model.pretrained} has {tokenizer.size:,} ids, and the model "
            f"has vectors for only {rows:,}. Use the tokenizer that belongs to these weights, or "
            "enlarge the model with transformers' resize_token_embeddings."
        )
    if rows < tokenizer.size:
        raise UserError(f"model.vocabulary must be at least {tokenizer.size}. Leave it out.")


def training_data(
    batches: Batches,
    tokenizer: Tokenizer,
    corpora: Sequence[tuple[ResolvedCorpus, str, Sequence[Any]]],
) -> TrainingData:
    """A corpus is given as its settings, its training text's digest and its validation split."""
    digests: dict[str, str] = {}
    for config, train, valid in corpora:
        digests |= {config.setting("train"): train, config.setting("valid"): digest(valid)}
    digests["data.tokenizer"] = digest(tokenizer.description)
    by_corpus = {config.name: valid for config, _, valid in corpora}
    return TrainingData(
        batches, [x for valid in by_corpus.values() for x in valid], digests, by_corpus
    )


def stand_in_tokenizer(setup: Setup) -> Tokenizer:
    """A tokenizer for planning: of the size that training would learn, or else a typical size."""
    if setup.data.tokenizer and not setup.model.vocabulary:
        return Tokenizer.load(setup.data.tokenizer)
    default_size = 400 if setup.data.units == "characters" else None
    alphabet = synthetic.alphabet(setup.data.vocabulary or default_size)
    return Tokenizer(bpe.describe(alphabet, [], prefix_space=False))
