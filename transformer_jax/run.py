"""A run from start to end: checks, the loop, and the report."""

import dataclasses
import logging

import jax
import numpy as np

from transformer_jax import comparison, fitting, resume
from transformer_jax.config import Config
from transformer_jax.errors import UserError
from transformer_jax.experiment import Experiment
from transformer_jax.origins import SavedRun
from transformer_jax.predictor import Predictor
from transformer_jax.report import run_report
from transformer_jax.tasks.base import Known, Scores
from transformer_jax.training import checkpoints, cluster
from transformer_jax.training.checkpoints import Progress
from transformer_jax.training.lease import Lease
from transformer_jax.training.loop import Loop
from transformer_jax.training.metrics import Row, read_rows
from transformer_jax.training.run_folder import CONFIG, REPORT, SCORES, RunFolder

log = logging.getLogger(__name__)

REPORTED_EXAMPLES = 100, 2000
"""A report scores one example for each step, within these bounds, so it never dwarfs the run."""


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever its path can."""

    path: str
    scores: Scores
    """On the validation split, with the best weights."""

    def __fspath__(self) -> str:
        return self.path

    @property
    def report(self) -> str:
        return f"{self.path}/{REPORT}"

    @property
    def metrics(self) -> list[Row]:
        return read_rows(RunFolder(self.path))


def train(config: Config, folder: RunFolder) -> Run:
    """Every check comes before the first write to the folder."""
    config.check_mesh(jax.device_count(), training=True)
    experiment, resuming = _experiment_for(folder, config)
    config, data, lease = experiment.config, experiment.data, Lease(folder)
    trainer = fitting.fitted_trainer(config, experiment.task, data.batches, experiment.steps)
    valid = experiment.task.batches(data.valid, config.train.batch)
    given = {} if resuming else experiment.pretrained_weights(trainer)

    def claim() -> None:
        lease.acquire()
        if resuming:
            folder.write_settings(config.model_dump())
        else:
            folder.begin(config.model_dump(), experiment.task.files(data), data.fingerprints)

    try:
        cluster.on_first_host(claim)
        if not folder.has(CONFIG):
            raise UserError(f"This host cannot see {folder}. Choose a folder that all hosts share.")
        return _report(
            experiment, folder, Loop(trainer, data.batches, valid, folder, lease).run(given)
        )
    finally:
        lease.release()


def _experiment_for(folder: RunFolder, config: Config) -> tuple[Experiment, bool]:
    """Reads the data, and refuses a folder that it would damage. Also tells whether it resumes."""
    stored = folder.settings()
    if stored is None or checkpoints.latest_progress(folder) is None:
        experiment = Experiment(config)
        if stored is None:
            folder.check_free(experiment.task.files(experiment.data))
        return experiment, False
    saved, origin = Config().overridden(stored), SavedRun(folder)
    resume.check_settings(folder, saved, config)
    same_tokenizer = saved.data.tokenizer == config.data.tokenizer
    experiment = Experiment(
        config, Known(origin.tokenizer, origin.facts) if same_tokenizer else None
    )
    resume.check_data(folder, experiment.data.fingerprints)
    return experiment, True


def _report(experiment: Experiment, folder: RunFolder, progress: Progress) -> Run:
    config = experiment.config
    merged = config.overridden({"model.lora_rank": 0})
    task = type(experiment.task)(merged, experiment.task.known)
    best = Predictor(merged, task, SavedRun(folder))
    valid = experiment.data.valid
    count = min(np.clip(progress.step, *REPORTED_EXAMPLES), len(valid))
    examples = [valid[i * len(valid) // count] for i in range(count)]
    loss = progress.best_loss
    if loss is None:  # It was stopped before any validation, and then shortened.
        loss = best.mean_loss(examples)[0]
    own, samples = task.assess(best.model, best.mesh, examples, loss)
    samples += task.samples(best.model, best.mesh, examples)
    step = progress.best_step or progress.step
    scores = {"step": step, "examples": len(examples), "loss": loss, **own}

    def write() -> None:
        folder.write_json(SCORES, scores)
        title = f"{folder.place.rpartition('/')[2]}: {config.task}"
        summary = comparison.summary(folder)._replace(scores=scores)
        folder.write(REPORT, run_report.render(title, summary, samples))

    cluster.on_first_host(write)
    return Run(folder.place, scores)
