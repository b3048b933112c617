"""A validation during training: the loss, the task's own scores, and the ranking of steps."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax.errors import UserError, suggest
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.fixed_shapes import FixedShapeSession
from transformer_jax.models.blueprint import Blueprint, Weights
from transformer_jax.tasks.base import Samples, Scores, Task
from transformer_jax.tasks.corpora import ScoredCorpus, combined_scores
from transformer_jax.tasks.text.benchmarks import benchmark_scores
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.config import TrainConfig
from transformer_jax.training.evaluation import Evaluator
from transformer_jax.training.metrics import VALID, Row, task_columns
from transformer_jax.training.step import Trainer
from transformer_jax.utils import logs

TASK_LOGGER = "transformer_jax.tasks"
"""Its warnings about inputs would come again at each validation."""
FROM_THE_LOSS = ("loss", "bits_per_byte")
Assessments = list[tuple[Scores, Samples]]
"""What `Task.assess` gave for each corpus."""


def thinned(corpora: Sequence[ScoredCorpus], most: int) -> list[list[Any]]:
    """Each corpus's equal share of `most` examples, spread evenly over it."""
    counts = [min(math.ceil(most / len(corpora)), len(corpus.examples)) for corpus in corpora]
    return [
        [corpus.examples[i * len(corpus.examples) // count] for i in range(count)]
        for corpus, count in zip(corpora, counts, strict=True)
    ]


def rank(task: type[Task], select_by: str, row: Row) -> list[float]:
    """A key by which the best validated row sorts first. The loss decides between equal scores."""
    sign = 1 if select_by.partition("/")[0] in (*FROM_THE_LOSS, *task.lower_is_better) else -1
    return [sign * row.get(VALID + select_by, sign * math.inf), row[VALID + "loss"]]


def _score_names(task: Task) -> tuple[str, ...]:
    return (*task.higher_is_better, *task.lower_is_better)


def loss_scores(corpus: ScoredCorpus, total: float, weight: float, sums: Row) -> Scores:
    """The scores that follow from the summed loss, and those of its metrics that are scores."""
    metrics = {name: x for name, x in sums.items() if name in _score_names(corpus.task)}
    return corpus.loss_scores(total / (weight or 1), weight) | task_columns(metrics, weight)


def check_select_by(
    corpora: Sequence[ScoredCorpus], config: TrainConfig, benchmarks: Sequence[ScoredCorpus] = ()
) -> None:
    first, select_by = corpora[0], config.select_by
    names = [*first.loss_scores(0.0, 0.0), *_score_names(first.task)]
    names += [f"{name}/{corpus.name}" for name in names for corpus in corpora if corpora[1:]]
    names += [f"{name}/{x.name}" for x in benchmarks for name in _score_names(x.task)]
    if select_by not in names:
        raise UserError(
            f"train.select_by={select_by} is no score of the task {first.task.name}. "
            f"{suggest(select_by, names)}"
        )
    is_of_benchmark = select_by.partition("/")[2] in (x.name for x in benchmarks)
    if (is_of_benchmark or not select_by.startswith(FROM_THE_LOSS)) and not config.scored_examples:
        raise UserError(f"train.select_by={select_by} needs train.scored_examples above 0.")


class Validator:
    """Validates the weights of a run. `compute` is how the finished model would predict."""

    def __init__(
        self,
        trainer: Trainer,
        corpora: Sequence[ScoredCorpus],
        compute: Compute,
        benchmarks: Sequence[ScoredCorpus] = (),
    ) -> None:
        assert isinstance(trainer.mesh, Mesh)
        task, config = trainer.task, trainer.config
        self._task, self._config, self._mesh, self._compute = task, config, trainer.mesh, compute
        self._corpora, self._benchmarks = corpora, benchmarks
        self._batches = [corpus.task.batches(corpus.examples, config.batch) for corpus in corpora]
        self._evaluator = Evaluator(task, trainer.blueprint, self._mesh, config.microbatches)
        self._scored = thinned(corpora, config.scored_examples if _score_names(task) else 0)
        self.is_greedy = any(self._scored) and task.setup.decode.beams > 1
        """Whether the scores come from greedy decoding, where the run's own has beams."""
        self._losses: list[Scores] = []
        self._assessed: Assessments = []
        self._best: dict[int | None, Assessments] = {}

    def __call__(self, weights: Weights) -> Row:
        """The `valid_*` columns."""
        self._losses, metrics = [], []
        for corpus, batches in zip(self._corpora, self._batches, strict=True):
            total, weight, sums = self._evaluator.sums(weights, batches)
            self._losses.append(loss_scores(corpus, total, weight, sums))
            metrics.append(task_columns(sums, weight))
        if not all(math.isfinite(own["loss"]) for own in self._losses):
            return {VALID + "loss": math.nan}
        self._assessed = self._assess(weights) if any(self._scored) else []
        columns = [losses | own for losses, own in zip(self._losses, metrics, strict=True)]
        for own, (scores, _) in zip(columns, self._assessed, strict=False):
            for name in filter(scores.__contains__, _score_names(self._task)):
                own.setdefault(name, float(scores[name]))
        row = combined_scores(self._corpora, columns)
        if self._benchmarks and self._config.scored_examples:
            with logs.only_errors(TASK_LOGGER):
                row = row | self.benchmark_scores(
                    self._model(weights), self._config.scored_examples
                )
        if (select_by := self._config.select_by) not in row:
            raise UserError(f"The task gave no score {select_by}. Choose another train.select_by.")
        return {VALID + name: value for name, value in row.items() if math.isfinite(value)}

    def benchmark_scores(self, model: Any, most: int) -> Scores:
        """The scores of `train.benchmarks`, on at most so many rows of each."""
        examples = [thinned([benchmark], most)[0] for benchmark in self._benchmarks]
        return benchmark_scores(self._benchmarks, model, self._mesh, examples)

    def _assess(self, weights: Weights) -> Assessments:
        model, each = (
            self._model(weights),
            zip(self._corpora, self._scored, self._losses, strict=True),
        )
        with FixedShapeSession().active(), logs.only_errors(TASK_LOGGER):
            return [
                self._scoring(corpus.task).assess(model, self._mesh, examples, losses["loss"])
                for corpus, examples, losses in each
            ]

    def _scoring(self, task: Task) -> Task:
        if self.is_greedy:
            task = copy.copy(task)
            task.setup = task.setup.replace(decode=task.setup.decode.replace(beams=1, n_best=1))
        return task

    def note(self, row: Row, progress: Progress) -> None:
        """Ranks the step that has just been validated among the best so far."""
        ranking = progress.ranking
        if not ranking and progress.best_step:  # An older run knows only its best loss.
            ranking = [[progress.best_loss, progress.best_loss, progress.best_step]]
        entry = [*rank(type(self._task), self._config.select_by, row), progress.step]
        progress.ranking = sorted([*ranking, entry])[: self._config.keep_best]
        progress.stale += 1
        if progress.ranking[0] is entry:
            progress.best_step, progress.best_loss = progress.step, row[VALID + "loss"]
            progress.best_by_corpus, progress.stale = self._losses, 0
            self._best = {progress.step: self._assessed}

    def assessed(self, step: int | None, examples: Sequence[Sequence[Any]]) -> Assessments:
        """The best step's assessments, if scoring these examples would only repeat them."""
        is_same = list(map(len, examples)) == list(map(len, self._scored)) and not self.is_greedy
        return self._best.get(step, []) if is_same else []

    def predict(self, weights: Weights, inputs: Sequence[Any], decode: DecodeConfig) -> list[Any]:
        task, model = self._task, self._model(weights)
        return list(
            map(task.brief, task.predict(model, self._mesh, dict(enumerate(inputs)), decode))
        )

    @functools.cached_property
    def _blueprint(self) -> Blueprint:
        return Blueprint(functools.partial(self._task.build, compute=self._compute))

    def _model(self, weights: Weights) -> Any:
        """The model as it would be loaded, with its matrices in the compute type."""
        matrices = {
            name: weights[name].astype(self._compute.dtype)
            for name, role in self._blueprint.roles.items()
            if role.is_matrix and isinstance(weights[name], jax.Array)  # The others are in 8 bits.
        }
        return self._blueprint.merge(weights | matrices)
