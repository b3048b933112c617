"""The ways in which a tokenised corpus becomes batches. Each `CorpusTask` picks one."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeVar

import jax
import numpy as np
from jaxtyping import Bool

from transformer_jax.data.config import ResolvedCorpus
from transformer_jax.data.pipeline.batches import Batches, BatchSize, ExampleBatches, StreamBatches
from transformer_jax.data.pipeline.corpus import Corpus
from transformer_jax.data.pipeline.draws import Weighted
from transformer_jax.data.pipeline.examples import (
    ALL,
    Answers,
    Examples,
    MaskedWindows,
    Pairs,
    Selection,
    Turns,
    Windows,
)
from transformer_jax.data.pipeline.store import Numbers, Store
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.inference.batching import power_of_two
from transformer_jax.tasks.base import Batch, Setup

log = logging.getLogger(__name__)

T = TypeVar("T")
RecordMask = Bool[np.ndarray, "records"]
TOKEN_ARRAYS = ("inputs", "targets", "segments")
PLANNED_ROW_EXAMPLES = 12
"""A plan reads no data, and assumes that a packed row holds at most this many examples."""


MakeExamples = Callable[[Store, Selection], Pairs | Answers | Turns]
"""Makes examples of the selected records."""


class Batching(Protocol):
    def training(self, corpora: Sequence[Corpus], size: BatchSize, seed: int) -> Batches:
        """Batches in which the corpora are mixed by their weights."""

    def evaluation(self, store: Store, size: BatchSize) -> Batches:
        """Batches in which each record of the store is scored once."""

    def shapes(self, size: BatchSize) -> Batch:
        """The shapes of the largest training batch."""

    def required_lengths(self, store: Store, corpus: ResolvedCorpus) -> Numbers:
        """The context that each record needs. Documents are cut into windows, and need none."""
        return np.zeros(0, int)


@dataclasses.dataclass(frozen=True)
class Documents(Batching):
    """For next-token prediction. Training joins the documents, and scoring reads each by itself."""

    setup: Setup
    tokenizer: Tokenizer

    def training(self, corpora: Sequence[Corpus], size: BatchSize, seed: int) -> Batches:
        length = self.setup.model.row_length
        if not self.setup.data.pack:
            windows = weighted(corpora, lambda store: Windows(store, self.tokenizer, length))
            return ExampleBatches(windows, size, length, pack=False, seed=seed)
        length = min(length, -(-max(corpus.train.total for corpus in corpora) // 8) * 8)
        stores, documents = weighted(corpora, lambda x: x), max(x.examples for x in corpora)
        return StreamBatches(stores, self.tokenizer, size, length, documents, seed)

    def evaluation(self, store: Store, size: BatchSize) -> Batches:
        length = self.setup.model.row_length
        in_tokens = BatchSize(tokens=size.rows(length) * length)
        return ExampleBatches(Windows(store, self.tokenizer, length), in_tokens, length, pack=True)

    def shapes(self, size: BatchSize) -> Batch:
        batch = token_shapes(self.setup, size)
        if self.setup.data.pack:
            shape = len(batch["inputs"]), PLANNED_ROW_EXAMPLES
            batch["segment_lengths"] = jax.ShapeDtypeStruct(shape, "int32")
        return batch


@dataclasses.dataclass(frozen=True)
class MaskedDocuments(Batching):
    """For masked language modelling: windows of each document, with some tokens hidden."""

    setup: Setup
    tokenizer: Tokenizer

    def training(self, corpora: Sequence[Corpus], size: BatchSize, seed: int) -> Batches:
        length = self.setup.model.row_length
        windows = weighted(corpora, lambda x: MaskedWindows(x, self.tokenizer, length, seed))
        return ExampleBatches(windows, size, length, self.setup.data.pack, seed)

    def evaluation(self, store: Store, size: BatchSize) -> Batches:
        length = self.setup.model.row_length
        windows = MaskedWindows(store, self.tokenizer, length)
        return ExampleBatches(windows, size, length, self.setup.data.pack)

    def shapes(self, size: BatchSize) -> Batch:
        return token_shapes(self.setup, size)


@dataclasses.dataclass(frozen=True)
class WholeExamples(Batching):
    """For records that are read whole, such as sentence pairs. Training skips overlong ones."""

    setup: Setup
    examples: MakeExamples
    truncation: str
    """Completes the warning "... are longer than the context, and are ...", for scored records."""
    arrays: Sequence[str] = TOKEN_ARRAYS
    """The integer arrays of a batch."""
    truncate_in_training: bool = False
    """Whether training cuts an overlong record instead of skipping it."""
    unusable: Callable[[Corpus], RecordMask] | None = None
    """Finds further records for training to skip."""
    directions: Callable[[ResolvedCorpus], Mapping[str, MakeExamples]] | None = None
    """The ways in which training reads a corpus, by name. By default there is one, `examples`."""
    made_up: Callable[[Corpus, int], Store | None] | None = None
    """Makes further records from a corpus and a seed, which add `data.copying` to each pass."""

    def training(self, corpora: Sequence[Corpus], size: BatchSize, seed: int) -> Batches:
        mixed: list[Weighted[Examples]] = []
        for corpus in corpora:
            with corpus.config.naming_errors():
                selection, directions = self._selection(corpus), self._directions(corpus.config)
            weight = corpus.config.weight and corpus.config.weight / len(directions)
            made_up = self.made_up(corpus, seed) if self.made_up else None
            for name, make in directions.items():
                mixed.append(Weighted(name, weight, make(corpus.train, selection)))
                if (
                    made_up
                    and (fits := make(made_up, ALL).full_lengths <= self.setup.model.context).any()
                ):
                    mixed.append(Weighted(name, None, make(made_up, fits), corpus.config.copying))
        return ExampleBatches(mixed, size, self.setup.model.context, self.setup.data.pack, seed)

    def evaluation(self, store: Store, size: BatchSize) -> Batches:
        examples = self.examples(store, ALL)
        self._warn_of_truncation(examples.full_lengths, self.truncation)
        return ExampleBatches(examples, size, self.setup.model.context, self.setup.data.pack)

    def shapes(self, size: BatchSize) -> Batch:
        return token_shapes(self.setup, size, self.arrays)

    def required_lengths(self, store: Store, corpus: ResolvedCorpus) -> Numbers:
        lengths = (make(store, ALL).full_lengths for make in self._directions(corpus).values())
        return functools.reduce(np.maximum, lengths)

    def _directions(self, corpus: ResolvedCorpus) -> Mapping[str, MakeExamples]:
        return self.directions(corpus) if self.directions else {corpus.name: self.examples}

    def _selection(self, corpus: Corpus) -> Selection:
        lengths = self.required_lengths(corpus.train, corpus.config)
        skipped = self.unusable(corpus) if self.unusable else np.zeros(len(lengths), bool)
        if self.truncate_in_training:
            self._warn_of_truncation(lengths, "cut to it")
        else:
            skipped = skipped | self._too_long(lengths)
        return ~skipped if skipped.any() else ALL

    def _too_long(self, lengths: Numbers) -> RecordMask:
        model = self.setup.model
        advice = f"Set model.context={lengths.max()} to train on them"
        if model.pretrained and model.positions == "learned":
            advice = "Shorten them, or set model.context as high as the model allows"
        reason = f"are longer than model.context={model.context} tokens"
        check_skipped(lengths > model.context, self.setup.data.max_skipped, reason, advice)
        return lengths > model.context

    def _warn_of_truncation(self, lengths: Numbers, outcome: str) -> None:
        if count := int(np.sum(lengths > self.setup.model.context)):
            message = "%s example(s) are longer than model.context=%d tokens, and are %s."
            log.warning(message, f"{count:,}", self.setup.model.context, outcome)


def weighted(corpora: Sequence[Corpus], content: Callable[[Store], T]) -> list[Weighted[T]]:
    return [Weighted(x.config.name, x.config.weight, content(x.train)) for x in corpora]


def token_shapes(
    setup: Setup, size: BatchSize, integers: Sequence[str] = TOKEN_ARRAYS
) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes of a batch of full rows, with some integer arrays and `weights`."""
    shape = size.rows(setup.model.row_length), setup.model.row_length
    dtypes = dict.fromkeys(integers, "int32") | {"weights": "float32"}
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, dtype in dtypes.items()}


def with_fitted_context(setup: Setup, lengths: Numbers) -> Setup:
    """The settings with a context that holds every example that `model.max_context` allows."""
    limit = setup.model.max_context or 0
    longest = int(lengths[lengths <= limit].max(initial=0))
    if longest <= setup.model.context:
        return setup
    context = min(power_of_two(longest), limit)
    log.info("Using model.context=%d, as the longest example has %d tokens.", context, longest)
    return setup.replace(model=setup.model.replace(context=context))


def check_skipped(skipped: RecordMask, max_skipped: float, reason: str, advice: str) -> None:
    """Refuses to skip more examples than the user allows, and warns of any that are skipped."""
    count, total = int(skipped.sum()), len(skipped)
    if count == total:
        raise UserError(f"All {total:,} example(s) {reason}. {advice}.")
    if count > max_skipped * total:
        raise UserError(
            f"{count:,} of {total:,} examples {reason}. {advice}, or leave them out with "
            f"data.max_skipped={math.ceil(100 * count / total) / 100:g}."
        )
    if count:
        log.warning("%s example(s) %s, and are skipped in training.", f"{count:,}", reason)
