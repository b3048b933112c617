"""The base of the tasks that predict tokens, from a corpus that may be larger than memory."""

import abc
import logging
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources, synthetic
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import holdout
from transformer_jax.data.pipeline.batches import Batches, BatchSize
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.corpus import prepare as prepare_corpus
from transformer_jax.data.pipeline.store import MemoryStore
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware import process
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key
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
from transformer_jax.tasks.text.batching import Batching, with_fitted_context

log = logging.getLogger(__name__)

TextModel = TypeVar(
    "TextModel", bound=LanguageModel | EncoderDecoder | RecurrentEncoderDecoder | TextEncoder
)


class CorpusTask(Task[TextModel]):
    """It learns a tokenizer, caches the tokenised corpus, and has a cross-entropy on tokens."""

    fields: ClassVar[tuple[str, ...]]
    """The names of the texts in a record, such as source and target."""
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
        if setup.data.test:  # Report a bad test file now, rather than after training.
            sources.open_shards(setup.data.test, setup.data, cls.fields)
        version = holdout.version_of(known.facts if known else None)

        def encoder(tokenizer: Tokenizer) -> RecordEncoder:
            adapted = cls.adapt(tokenizer)
            return cls.encoder_for(adapted, version)(adapted)

        corpus = prepare_corpus(
            setup.data,
            cls.fields,
            known.tokenizer if known else None,
            process.host(),
            encoder,
            version,
            setup.model.vocabulary if setup.model.pretrained else None,
        )
        check_vocabulary(setup, corpus.tokenizer)
        facts = cls.learn(corpus, known.facts if known else {}) | {holdout.VERSION_FACT: version}
        task = cls(setup, TaskAssets(corpus.tokenizer, facts))
        if setup.model.max_context and len(lengths := task.batching.required_lengths(corpus.train)):
            valid_lengths = task.batching.required_lengths(task.store(corpus.valid))
            fitted = with_fitted_context(setup, np.concatenate([lengths, valid_lengths]))
            task = cls(fitted, task.assets)
        batches = task.batching.training(corpus, size, seed)
        log.info(
            "%s tokens to train on, with a vocabulary of %s; %s example(s) to validate on.",
            *(f"{n:,}" for n in (corpus.train.total, corpus.tokenizer.size, len(corpus.valid))),
        )
        digests = fingerprints(corpus.fingerprint, corpus.valid, corpus.tokenizer)
        return task, TrainingData(batches, corpus.valid, digests)

    @classmethod
    def adapt(cls, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer with any further tokens that the task needs."""
        return tokenizer

    @classmethod
    def encoder_for(cls, tokenizer: Tokenizer, rules_version: int) -> type[RecordEncoder]:
        """The class that turns a record into tokens."""
        return RecordEncoder

    @property
    def encoder(self) -> type[RecordEncoder]:
        return self.encoder_for(self.tokenizer, holdout.version_of(self.facts))

    def store(self, examples: Sequence[Record]) -> MemoryStore:
        """Tokenises a validation or test split in memory."""
        store = MemoryStore(examples, self.tokenizer, self.encoder)
        check_ids(store.tokens, self.vocabulary)
        return store

    @classmethod
    def learn(cls, corpus: Corpus, facts: dict[str, Any]) -> dict[str, Any]:
        """The task's facts, given those of the model that it starts from."""
        return {}

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task = cls(setup, TaskAssets(cls.adapt(stand_in_tokenizer(setup)), {}))
        return task, task.batching.shapes(size)

    def as_row(self, example: Record) -> dict[str, Any]:
        return dict(zip(self.fields, example, strict=True))

    def read(self, spec: str, config: DataConfig) -> list[Record]:
        return sources.read_all(spec, config, self.fields)

    def batches(self, examples: Sequence[Record], size: BatchSize) -> Batches:
        return self.batching.evaluation(self.store(examples), size)

    def loss(
        self, model: TextModel, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        check_ids(batch["targets"], model.vocabulary)
        hidden = self.hidden(model, batch, dropout_key)
        targets, weights = batch["targets"], batch["weights"]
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


def fingerprints(train: str, valid: Sequence[Any], tokenizer: Tokenizer) -> dict[str, str]:
    return {
        "data.train": train,
        "data.valid": digest(valid),
        "data.tokenizer": digest(tokenizer.description),
    }


def stand_in_tokenizer(setup: Setup) -> Tokenizer:
    """A tokenizer for planning: of the size that training would learn, or else a typical size."""
    if setup.data.tokenizer and not setup.model.vocabulary:
        return Tokenizer.load(setup.data.tokenizer)
    default_size = 400 if setup.data.units == "characters" else None
    alphabet = synthetic.alphabet(setup.data.vocabulary or default_size)
    return Tokenizer(bpe.describe(alphabet, [], prefix_space=False))
