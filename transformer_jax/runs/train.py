"""A run from start to end: checks, the loop, and the report."""

import dataclasses
import logging

import jax

from transformer_jax.config.schema import Overrides
from transformer_jax.errors import UserError, redact
from transformer_jax.report import run_report
from transformer_jax.runs import comparison, fitting, resume
from transformer_jax.runs.experiment import Experiment, without_secrets
from transformer_jax.runs.predictor import Predictor
from transformer_jax.tasks.base import Scores, TaskAssets
from transformer_jax.training import checkpoints, cluster
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.lease import Lease
from transformer_jax.training.loop import Loop
from transformer_jax.training.metrics import Row, read_rows
from transformer_jax.training.origins import SavedRun
from transformer_jax.training.run_folder import CONFIG, REPORT, SCORES, RunFolder
from transformer_jax.training.step import Trainer

log = logging.getLogger(__name__)

MAX_SCORED_EXAMPLES = 5000
"""The final scores are on the whole validation split, or on this many spread evenly over it."""


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever a path is expected."""

    path: str
    scores: Scores
    """The scores of the best weights on the validation split."""

    def __fspath__(self) -> str:
        return self.path

    @property
    def report(self) -> str:
        return f"{self.path}/{REPORT}"

    @property
    def metrics(self) -> list[Row]:
        return read_rows(RunFolder(self.path))


def train(request: resume.Request, folder: RunFolder) -> Run:
    """Trains or resumes a run. Nothing is written to the folder until every check has passed."""
    resuming = bool(checkpoints.saved_steps(folder))
    experiment, trainer = (_resumed if resuming else _new)(request, folder)
    data, lease = experiment.data, Lease(folder)
    valid = experiment.task.batches(data.valid, experiment.config.train.batch)
    pretrained = {} if resuming else experiment.pretrained_weights(trainer)
    settings = without_secrets(experiment.config)
    choices = {
        "train.accumulate": trainer.config.microbatches,
        "mesh.fsdp": trainer.mesh.shape["fsdp"],
    }
    facts = {"fingerprints": data.fingerprints, **resume.machine_facts(choices)}

    def claim() -> None:
        lease.acquire()
        if resuming:
            folder.write_settings(settings)
            folder.update_facts(**facts, saved=True)
        else:
            origin = resume.request_facts(request, experiment.config)
            folder.begin(settings, experiment.task.files(data), facts | origin)

    try:
        cluster.on_first_host(claim)
        if not folder.has(CONFIG):
            raise UserError(f"This host cannot see {folder}. Choose a folder that all hosts share.")
        progress = Loop(trainer, data.batches, valid, folder, lease).run(pretrained)
        cluster.on_first_host(lambda: folder.update_facts(steps=progress.steps))
        return _report(experiment, folder, progress, choices)
    finally:
        lease.release()


def _new(request: resume.Request, folder: RunFolder) -> tuple[Experiment, Trainer]:
    """Sets up a new run. It may replace a run that never saved, but no other files."""
    folder.settings()  # Refuses a newer format.
    if not (is_ours := bool(folder.facts)):
        folder.check_free({})
    request.config.check_mesh(jax.device_count(), training=True)
    experiment = Experiment(request.config.suited_to_data())
    if not is_ours:
        folder.check_free(experiment.task.files(experiment.data))
    return experiment, _fitted_trainer(experiment, {})


def _resumed(request: resume.Request, folder: RunFolder) -> tuple[Experiment, Trainer]:
    saved = resume.saved_config(folder)
    config, origin = resume.resumed_config(request, saved, folder), SavedRun(folder)
    config.check_mesh(jax.device_count(), training=True)
    same_tokenizer = redact(saved.data.tokenizer or "") == redact(config.data.tokenizer or "")
    assets = TaskAssets(origin.tokenizer, origin.facts) if same_tokenizer else None
    experiment = Experiment(config, assets)
    resume.check_data(folder, experiment.data.fingerprints)
    try:
        choices = resume.earlier_choices(saved, config, folder)
        return experiment, _fitted_trainer(experiment, choices)
    except UserError:  # What suited the run before may not fit now.
        experiment.config = resume.with_automatic_choices(request, experiment.config)
        return experiment, _fitted_trainer(experiment, {})


def _fitted_trainer(experiment: Experiment, choices: Overrides) -> Trainer:
    config = experiment.config.overridden(choices) if choices else experiment.config
    batches = experiment.data.batches
    return fitting.fitted_trainer(config, experiment.task, batches, experiment.steps)


def _report(
    experiment: Experiment, folder: RunFolder, progress: Progress, choices: Overrides
) -> Run:
    config, origin = experiment.config, SavedRun(folder)
    merged = config.overridden({"model.lora_rank": 0, **choices})
    task = type(experiment.task)(merged, experiment.task.assets)
    best = Predictor(merged, task, origin)
    valid = experiment.data.valid
    count = min(MAX_SCORED_EXAMPLES, len(valid))
    log.info("Scoring %s of %s validation examples.", f"{count:,}", f"{len(valid):,}")
    examples = [valid[i * len(valid) // count] for i in range(count)]
    loss = progress.best_loss
    if loss is None or origin.loaded_step != progress.best_step:
        loss = best.mean_loss(examples)[0]
    task_scores, samples = task.assess(best.model, best.mesh, examples, loss)
    samples += task.samples(best.model, best.mesh, examples)
    scores = {"step": origin.loaded_step, "examples": len(examples), "loss": loss, **task_scores}

    def write() -> None:
        folder.write_json(SCORES, scores)
        title = f"{folder.path.rpartition('/')[2]}: {config.task}"
        summary = comparison.summary(folder)._replace(scores=scores)
        folder.write(REPORT, run_report.render(title, summary, samples))

    cluster.on_first_host(write)
    return Run(folder.path, scores)
