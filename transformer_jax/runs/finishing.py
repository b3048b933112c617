"""The end of a run: the scores of its best weights, and its report."""

import json
import logging

from transformer_jax.config.schema import Overrides
from transformer_jax.report import run_report
from transformer_jax.runs import comparison
from transformer_jax.runs.experiment import Experiment
from transformer_jax.runs.predictor import Predictor
from transformer_jax.tasks.base import Scores, sample_indices
from transformer_jax.tasks.corpora import combined_samples, combined_scores, validation_corpora
from transformer_jax.training import cluster
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.origins import SavedRun
from transformer_jax.training.run_folder import OUTPUTS, REPORT, SCORES, RunFolder
from transformer_jax.training.validation import Validator, loss_scores, thinned

log = logging.getLogger(__name__)

MAX_SCORED_EXAMPLES = 5000
"""The final scores are on the whole validation split, or on this many spread evenly over it."""


def finish(
    experiment: Experiment,
    folder: RunFolder,
    progress: Progress,
    validator: Validator,
    choices: Overrides,
) -> Scores:
    """Writes the scores, the outputs and the report. `choices` are those made for the devices."""
    config, origin = experiment.config, SavedRun(folder)
    merged = config.overridden({"model.lora_rank": 0, **choices})
    task = type(experiment.task)(merged, experiment.task.assets)
    best, corpora = Predictor(merged, task, origin), validation_corpora(task, experiment.data)
    scored, losses = thinned(corpora, MAX_SCORED_EXAMPLES), progress.best_by_corpus
    if not losses or origin.loaded_step != progress.best_step:
        losses = [loss_scores(x, *best.loss_sums(x.examples, x.task)) for x in corpora]
    each = list(zip(corpora, scored, losses, strict=True))
    if not (assessed := validator.assessed(origin.loaded_step, scored)):
        counts = sum(map(len, scored)), sum(len(corpus.examples) for corpus in corpora)
        if counts[0] < counts[1]:
            log.info("Scoring %s of %s validation examples.", *(f"{n:,}" for n in counts))
        assessed = [
            corpus.task.assess(best.model, best.mesh, examples, own["loss"])
            for corpus, examples, own in each
        ]
    own_scores, shown = [], []
    for (corpus, examples, own), (task_scores, rows) in zip(each, assessed, strict=True):
        own_scores.append({"examples": len(examples), **own, **task_scores})
        rows = [rows[i] for i in sample_indices(len(rows))] if task.keeps_outputs else rows
        shown.append(rows + corpus.task.samples(best.model, best.mesh, examples))
    scores = {"step": origin.loaded_step, **combined_scores(corpora, own_scores)}
    scores |= validator.benchmark_scores(best.model, MAX_SCORED_EXAMPLES)

    def write() -> None:
        tables = {"Samples": combined_samples(corpora, shown)}
        if task.keeps_outputs:
            outputs = combined_samples(corpora, [rows for _, rows in assessed])
            lines = (f"{json.dumps(row, ensure_ascii=False)}\n" for row in outputs)
            folder.write(OUTPUTS, "".join(lines))
            tables |= task.analyse(outputs)
        folder.write_json(SCORES, scores)
        title = f"{folder.path.rpartition('/')[2]}: {config.task}"
        summary = comparison.summary(folder)._replace(scores=scores)
        folder.write(REPORT, run_report.render(title, summary, tables))

    cluster.on_first_host(write)
    return scores
