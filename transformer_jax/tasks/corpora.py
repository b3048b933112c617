"""Scores each corpus of a mixture by itself, and combines their scores."""

import copy
import logging
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformer_jax.data.config import MAIN, DataConfig, ResolvedCorpus
from transformer_jax.errors import UserError, check_not_redacted
from transformer_jax.tasks.base import Samples, Scores, Task, TrainingData, held_out_name
from transformer_jax.utils.storage import Folder

log = logging.getLogger(__name__)

COUNTS = ("examples", "tokens")
"""The scores that add up over corpora. Any other number is averaged."""


class ScoredCorpus(NamedTuple):
    """The validation or test examples of one corpus."""

    name: str
    task: Task
    """The task with this corpus's settings, such as its languages. It batches and assesses."""
    examples: Sequence[Any]
    weight: float = 1.0

    def loss_scores(self, loss: float, count: float) -> Scores:
        """The scores that follow from a mean loss over all the examples' `count` tokens."""
        size = self.task.scored_bytes(self.examples)
        return {"loss": loss} | (
            {"bits_per_byte": loss * count / math.log(2) / size} if size else {}
        )


def validation_corpora(task: Task, data: TrainingData) -> list[ScoredCorpus]:
    """The corpora of a run that have validation examples."""
    return [
        _scored(task, corpus, examples, corpus.target_language)
        for corpus in task.setup.data.each_corpus()
        if (examples := data.valid_of(corpus.name))
    ]


def corpora_to_evaluate(task: Task, run: Folder | None) -> list[ScoredCorpus]:
    """Reads the corpora that have test data, or if none has, the validation splits of a run."""
    corpora = task.setup.data.each_corpus()

    def read(corpus: ResolvedCorpus, spec: str, language: str | None) -> ScoredCorpus:
        with corpus.naming_errors():
            check_not_redacted(spec)
            return _scored(task, corpus, task.read(spec, corpus), language)

    # `data.languages` describes the training data, and `data.test` may be in other languages.
    if tested := [
        read(corpus, corpus.test, None if corpus.name == MAIN else corpus.target_language)
        for corpus in corpora
        if corpus.test
    ]:
        return tested
    if task.splits_itself:
        return [read(corpora[0], task.setup.data.training_path, None)]
    if run is None:
        raise UserError("There is nothing to score. Add data.test=FILE to the command.")
    log.warning("There is no data.test, so these are the scores of the validation split.")
    validated = []
    for corpus in corpora:
        if corpus.valid:
            validated.append(read(corpus, corpus.valid, corpus.target_language))
        elif not corpus.is_mixed or (corpus.train and corpus.holdout):
            examples = task.read(run / held_out_name(corpus.name), DataConfig())
            validated.append(_scored(task, corpus, examples, corpus.target_language))
    return validated


def _scored(
    task: Task, corpus: ResolvedCorpus, examples: Sequence[Any], language: str | None
) -> ScoredCorpus:
    """With a `language`, the corpus's own languages replace those of the decoding settings."""
    if corpus.is_mixed or corpus.name != MAIN or language:
        task, decode = copy.copy(task), task.setup.decode
        if language:
            source = corpus.source_language or decode.source_language
            decode = decode.replace(language=language, source_language=source)
        task.setup = task.setup.replace(data=corpus, decode=decode)
    return ScoredCorpus(corpus.name, task, examples, corpus.weight or 1.0)


def combined_scores(corpora: Sequence[ScoredCorpus], scores: Sequence[Scores]) -> Scores:
    """The mean of each score by the corpora's weights, and then each corpus's own as NAME/CORPUS.

    A text, such as a signature, is given once if all corpora have the same.
    """
    if len(corpora) == 1:
        return scores[0]
    weights = [corpus.weight for corpus in corpora]
    overall: Scores = {}
    for name in scores[0]:
        values = [own.get(name) for own in scores]
        if not all(isinstance(value, int | float) for value in values):
            overall |= {name: values[0]} if values.count(values[0]) == len(values) else {}
        elif name in COUNTS:
            overall[name] = sum(own[name] for own in scores)
        elif name == "perplexity":  # It stays the exponential of the loss.
            overall[name] = math.exp(statistics.fmean([math.log(x[name]) for x in scores], weights))
        else:
            overall[name] = statistics.fmean([x[name] for x in scores], weights)
    return overall | {
        f"{name}/{corpus.name}": value
        for corpus, own in zip(corpora, scores, strict=True)
        for name, value in own.items()
        if isinstance(value, int | float) or name not in overall
    }


def combined_samples(corpora: Sequence[ScoredCorpus], samples: Sequence[Samples]) -> Samples:
    """The samples of all corpora, each with the name of its own if there are several."""
    if len(corpora) == 1:
        return samples[0]
    named = zip(corpora, samples, strict=True)
    return [{"corpus": corpus.name} | row for corpus, rows in named for row in rows]
