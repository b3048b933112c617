"""Benchmarks of a language model, scored as lm-eval scores them: choices, and last words."""

import logging
import math
import posixpath
import re
import statistics
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from jax.sharding import Mesh

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import benchmarks
from transformer_jax.data.formats.benchmarks import Question
from transformer_jax.data.io.files import split_paths
from transformer_jax.data.pipeline.batches import BatchSize
from transformer_jax.errors import UserError, check_not_redacted, redact
from transformer_jax.inference.continuations import Likelihood, score_continuations
from transformer_jax.models.text import LanguageModel
from transformer_jax.tasks.base import Samples, Scores, Setup, Task, TaskAssets, TrainingData
from transformer_jax.tasks.corpora import ScoredCorpus
from transformer_jax.tasks.text.language_model import LanguageModelling

log = logging.getLogger(__name__)


class Benchmark(LanguageModelling):
    """A task that only scores. Its `loss` is a right answer's mean negative log-probability."""

    has_loss = False
    lower_is_better: ClassVar[tuple[str, ...]] = ("loss",)

    @classmethod
    def variant(cls, data: DataConfig) -> type[Task]:
        return cls

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        raise UserError(
            f"The task {cls.name} is only scored. Use `evaluate MODEL data.test=FILE`, or train a "
            "language-model with train.benchmarks=FILE."
        )

    def read(self, spec: str, config: DataConfig) -> list[Any]:
        other = None if config.columns else benchmark_for(spec, config)
        if other and other.fields != self.fields:
            raise UserError(f"{redact(spec)} has rows for task={other.name}. Give that task.")
        return benchmarks.read_questions(spec, config, self.fields)

    def likelihoods(
        self, model: LanguageModel, mesh: Mesh, questions: Sequence[Question]
    ) -> list[list[Likelihood]]:
        """For each question, those of a space and each of its choices."""
        pairs = [pair for question in questions for pair in self._encoded(question)]
        if cut := sum(len(prompt) + len(choice) - 1 > self.context for prompt, choice in pairs):
            message = "%d choice(s) do not fit model.context=%d with their query, which is cut."
            log.warning(message, cut, self.context)
        found = iter(score_continuations(model, mesh, pairs))
        return [[next(found) for _ in question.choices] for question in questions]

    def _encoded(self, question: Question) -> list[tuple[list[int], list[int]]]:
        """White space at the query's end belongs to the choices, as a token may join it to them."""
        query = question.query.rstrip()
        texts = [f"{question.query} {choice}" for choice in question.choices]
        asked, *wholes = self.tokenizer.encode_batch([query, *texts])
        prompt = [*self.start_ids, *asked] or [self.tokenizer.start]
        return [
            (prompt, whole[len(asked) :])
            if whole[: len(asked)] == asked
            else (prompt, self.tokenizer.encode(text[len(query) :]))
            for text, whole in zip(texts, wholes, strict=True)
        ]


class MultipleChoice(Benchmark):
    name = "multiple-choice"
    aliases = ()
    fields = benchmarks.CHOICES
    higher_is_better = ("accuracy", "normalised_accuracy")

    def assess(
        self, model: LanguageModel, mesh: Mesh, examples: Sequence[Any], loss: float
    ) -> tuple[Scores, Samples]:
        """The normalised accuracy divides each log-probability by the choice's characters."""
        rows = []
        for question, found in zip(examples, self.likelihoods(model, mesh, examples), strict=True):
            logprobs, gold = np.array([x.logprob for x in found]), question.gold
            by_length = logprobs / list(map(len, question.choices))
            rows.append((-logprobs[gold], logprobs.argmax() == gold, by_length.argmax() == gold))
        names = "loss", *self.higher_is_better
        return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True)), []


class LastWord(Benchmark):
    name = "last-word"
    aliases = ()
    fields = benchmarks.LAST_WORDS
    higher_is_better = ("accuracy",)

    def assess(
        self, model: LanguageModel, mesh: Mesh, examples: Sequence[Any], loss: float
    ) -> tuple[Scores, Samples]:
        """A word is right if greedy decoding would write all of its tokens."""
        words = [word for (word,) in self.likelihoods(model, mesh, examples)]
        loss = -statistics.fmean(word.logprob for word in words)
        accuracy = statistics.fmean(word.is_greedy for word in words)
        return {"loss": loss, "accuracy": accuracy, "perplexity": math.exp(min(loss, 700))}, []


def benchmark_for(spec: str, config: DataConfig) -> type[Benchmark] | None:
    """The benchmark whose rows a file has, if any."""
    fields = benchmarks.fields_of(spec, config)
    return next((task for task in (MultipleChoice, LastWord) if task.fields == fields), None)


def read_benchmarks(task: Task, specs: str | None) -> list[ScoredCorpus]:
    """Reads `train.benchmarks`, for the model of a task. Each is named for its file."""
    if not specs:
        return []
    if not isinstance(task, LanguageModelling):
        raise UserError(f"train.benchmarks is for language models, and not {task.name}. Remove it.")
    found: list[ScoredCorpus] = []
    taken, config = {corpus.name for corpus in task.setup.data.each_corpus()}, DataConfig()
    for spec in split_paths(specs):
        check_not_redacted(spec)
        if (kind := benchmark_for(spec, config)) is None:
            raise UserError(
                f"{redact(spec)}, in train.benchmarks, needs the columns query, choices and gold, "
                "or context and continuation."
            )
        name = re.sub(r"[^\w-]+", "_", re.split(r"[.?]", posixpath.basename(redact(spec)))[0])
        if name in taken:
            raise UserError(f"Scores are named {name} twice. Rename that file of train.benchmarks.")
        taken.add(name)
        benchmark = kind(task.setup, task.assets)
        found.append(ScoredCorpus(name, benchmark, benchmark.read(spec, config)))
    return found


def benchmark_scores(
    corpora: Sequence[ScoredCorpus], model: LanguageModel, mesh: Mesh, examples: Sequence[Any]
) -> Scores:
    """The scores of each benchmark on its examples, as SCORE/NAME."""
    scores: Scores = {}
    for (name, task, *_), own in zip(corpora, examples, strict=True):
        found = task.assess(model, mesh, own, math.nan)[0]
        scores |= {f"{x}/{name}": found[x] for x in (*task.higher_is_better, *task.lower_is_better)}
    return scores
