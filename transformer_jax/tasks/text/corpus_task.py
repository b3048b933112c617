"""What the tasks that learn from a corpus share: a tokenizer, a cache and a loss on tokens."""

import abc
import logging
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np
from jaxtyping import Bool

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources, synthetic
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline import corpus, holdout
from transformer_jax.data.pipeline.batches import Batches, BatchSize
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.store import MemoryStore, Numbers, Store
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware import process
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.dropout import Key
from transformer_jax.models.text import check_ids
from transformer_jax.tasks.base import Batch, Loss, Setup, Task, TaskAssets, TrainingData
from transformer_jax.tasks.loss import token_loss
from transformer_jax.tasks.text import row_lengths

log = logging.getLogger(__name__)


class CorpusTask(Task):
    fields: ClassVar[tuple[str, ...]]
    arrays: ClassVar[tuple[str, ...]] = ("inputs", "targets", "segments")
    """The integer arrays of a batch."""
    weighs = "tokens"

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        if setup.data.test:  # A mistake in it should show now, and not after training.
            sources.open_shards(setup.data.test, setup.data, cls.fields)
        version = holdout.version_of(known.facts if known else None)

        def encoder(tokenizer: Tokenizer) -> RecordEncoder:
            adapted = cls.adapt(tokenizer)
            return cls.encoder_for(adapted, version)(adapted)

        text = corpus.prepare(
            setup.data,
            cls.fields,
            known.tokenizer if known else None,
            process.host(),
            encoder,
            version,
            setup.model.vocabulary if setup.model.pretrained else None,
        )
        check_vocabulary(setup, text.tokenizer)
        facts = cls.learn(text, known.facts if known else {}) | {holdout.VERSION_FACT: version}
        task = cls(setup, TaskAssets(text.tokenizer, facts))
        if setup.model.max_context:
            task = task._with_fitted_context(text)
        batches = task.training_batches(text, size, seed)
        log.info(
            "%s tokens to train on, with a vocabulary of %s; %s example(s) to validate on.",
            *(f"{n:,}" for n in (text.train.total, text.tokenizer.size, len(text.valid))),
        )
        prints = fingerprints(text.fingerprint, text.valid, text.tokenizer)
        return task, TrainingData(batches, text.valid, prints)

    @classmethod
    def adapt(cls, tokenizer: Tokenizer) -> Tokenizer:
        """The tokenizer with any further tokens that the task needs."""
        return tokenizer

    @classmethod
    def encoder_for(cls, tokenizer: Tokenizer, rules_version: int) -> type[RecordEncoder]:
        return RecordEncoder

    @property
    def encoder(self) -> type[RecordEncoder]:
        return self.encoder_for(self.tokenizer, holdout.version_of(self.facts))

    def store(self, examples: Sequence[Record]) -> MemoryStore:
        """The tokens of a split that is scored."""
        store = MemoryStore(examples, self.tokenizer, self.encoder)
        check_ids(store.tokens, self.vocabulary)
        return store

    @classmethod
    def learn(cls, text: Corpus, facts: dict[str, Any]) -> dict[str, Any]:
        """The task's facts, given those of the model that it starts from."""
        return {}

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        known = TaskAssets(cls.adapt(stand_in_tokenizer(setup)), {})
        return cls(setup, known), full_batch(setup, size, cls.arrays)

    def as_row(self, example: Record) -> dict[str, Any]:
        return dict(zip(self.fields, example, strict=True))

    def read(self, spec: str, config: DataConfig) -> list[Record]:
        return sources.read_all(spec, config, self.fields)

    def loss(
        self, model: Any, batch: Batch, dropout_key: Key = None, label_smoothing: float = 0.0
    ) -> Loss:
        check_ids(batch["targets"], model.vocabulary)
        hidden = self.hidden(model, batch, dropout_key)
        targets, weights = batch["targets"], batch["weights"]
        return token_loss(model.output_layer(hidden), targets, weights, label_smoothing)

    def hidden(self, model: Any, batch: Batch, dropout_key: Key) -> Vectors:
        """The vectors from which the targets are told."""
        segments = batch.get("segments")
        known = {name: batch[name] for name in batch.keys() & {"segment_lengths"}}
        return model.hidden(batch["inputs"], segments, **known, dropout_key=dropout_key)  # type: ignore[no-any-return]

    @abc.abstractmethod
    def training_batches(self, text: Corpus, size: BatchSize, seed: int) -> Batches: ...

    def example_lengths(self, store: Store) -> Numbers:
        """The context that each example needs. Documents are cut into windows, and need none."""
        return np.zeros(0, int)

    def _with_fitted_context(self, text: Corpus) -> Self:
        if not len(training := self.example_lengths(text.train)):
            return self
        lengths = np.concatenate([training, self.example_lengths(self.store(text.valid))])
        model = self.setup.model
        fitted = model.replace(context=row_lengths.fitted_context(model, lengths))
        return type(self)(self.setup.replace(model=fitted), self.assets)

    def skipped(self, store: Store) -> Bool[np.ndarray, "records"]:
        """The examples that are too long to train on, if the user allows for so many."""
        lengths = self.example_lengths(store)
        reason = f"are longer than model.context={self.context} tokens"
        advice = row_lengths.too_long_advice(self.setup.model, int(lengths.max()))
        max_skipped = self.setup.data.max_skipped
        row_lengths.check_skipped(lengths > self.context, max_skipped, reason, advice)
        return lengths > self.context

    def report_cut(self, store: Store, fate: str) -> None:
        if too_long := int(np.sum(self.example_lengths(store) > self.context)):
            message = "%s example(s) are longer than model.context=%d tokens, and are %s."
            log.warning(message, f"{too_long:,}", self.context, fate)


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
    """One of the size that training would end up with, or where that is unknown, a usual size."""
    if setup.data.tokenizer and not setup.model.vocabulary:
        return Tokenizer.load(setup.data.tokenizer)
    usual = 400 if setup.data.units == "characters" else None
    alphabet = synthetic.alphabet(setup.data.vocabulary or usual)
    return Tokenizer(bpe.describe(alphabet, [], prefix_space=False))


def full_batch(setup: Setup, size: BatchSize, integers: Sequence[str]) -> Batch:
    shape = size.rows(setup.model.row_length), setup.model.row_length
    types = dict.fromkeys(integers, "int32") | {"weights": "float32"}
    return {name: jax.ShapeDtypeStruct(shape, np.dtype(kind)) for name, kind in types.items()}


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # A little higher, and a float overflows.
