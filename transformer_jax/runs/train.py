"""A run from start to end: checks, the loop, and the report."""

import contextlib
import dataclasses
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax

from transformer_jax.config.schema import Config, Overrides
from transformer_jax.errors import UserError, redact
from transformer_jax.runs import comparison, finishing, fitting, resume
from transformer_jax.runs.experiment import Experiment, without_secrets
from transformer_jax.runs.frozen_weights import FrozenWeights
from transformer_jax.tasks.base import Scores, TaskAssets
from transformer_jax.tasks.corpora import validation_corpora
from transformer_jax.training import checkpoints, cluster, trackers, validation
from transformer_jax.training.additions import NO_ADDITIONS, Additions
from transformer_jax.training.callbacks import Callback
from transformer_jax.training.config import TrainConfig
from transformer_jax.training.lease import Lease
from transformer_jax.training.loop import Loop, Start
from transformer_jax.training.metrics import Row, read_rows
from transformer_jax.training.origins import SavedRun
from transformer_jax.training.run_folder import CHECKPOINTS, CONFIG, REPORT, RunFolder
from transformer_jax.training.step import Trainer


@dataclasses.dataclass(frozen=True)
class Run:
    """A finished run. It can be passed wherever a path is expected.

    Attributes:
        path: Its folder.
        report: The path of its `report.html`.
        metrics: The logged rows, each a dict with `step`, `loss` and more.
        checkpoints: The path of each kept checkpoint, by step. `load` and `branch` take these.

    Example:
        losses = [row["loss"] for row in run.metrics]
    """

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

    @property
    def checkpoints(self) -> dict[int, str]:
        steps = sorted(checkpoints.saved_steps(RunFolder(self.path)))
        return {step: f"{self.path}/{CHECKPOINTS}/{step}" for step in steps}


def train(
    request: resume.Request,
    folder: RunFolder,
    additions: Additions = NO_ADDITIONS,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Trains or resumes a run. Nothing is written to the folder until every check has passed."""
    if checkpoints.saved_steps(folder):
        experiment, trainer = continued(request, resume.saved_config(folder), folder, additions)
        return run(experiment, trainer, folder, callbacks, {}, None)
    if "branch" in folder.facts:
        raise UserError(f"{folder} is a branch without a checkpoint. Run `branch` for it again.")
    check_free(folder, {})
    request.config.check_mesh(jax.device_count(), training=True)
    experiment = Experiment(request.config.suited_to_data())
    check_free(folder, experiment.task.files(experiment.data))
    trainer = _fitted_trainer(experiment, {}, additions)
    facts = resume.request_facts(request, experiment.config)
    return run(
        experiment, trainer, folder, callbacks, experiment.pretrained_weights(trainer), facts
    )


def check_free(folder: RunFolder, files: Mapping[str, str]) -> None:
    """A new run may replace a run that never saved, but no other files."""
    folder.settings()  # Refuses a newer format.
    if not folder.facts:
        folder.check_free(files)


def continued(
    request: resume.Request,
    saved: Config,
    folder: RunFolder,
    additions: Additions,
    other_data: Collection[str] = (),
) -> tuple[Experiment, Trainer]:
    """Sets up a run that goes on from a checkpoint of `folder`. `other_data` may have changed."""
    config, origin = resume.resumed_config(request, saved, folder), SavedRun(folder)
    config.check_mesh(jax.device_count(), training=True)
    same_tokenizer = redact(saved.data.tokenizer or "") == redact(config.data.tokenizer or "")
    assets = TaskAssets(origin.tokenizer, origin.facts) if same_tokenizer else None
    experiment = Experiment(config, assets)
    resume.check_data(folder, experiment.data.fingerprints, other_data)
    try:
        choices = resume.earlier_choices(saved, config, folder)
        trainer = _fitted_trainer(experiment, choices, additions)
    except UserError:  # What suited the run before may not fit now.
        experiment.config = resume.with_automatic_choices(request, experiment.config)
        trainer = _fitted_trainer(experiment, {}, additions)
    if latest := next(checkpoints.readable(folder), None):
        additions.check(latest.progress.additions, trainer.trained_shapes, folder.path)
    experiment.frozen = FrozenWeights(trainer)
    experiment.frozen.resume(folder)
    return experiment, trainer


def _fitted_trainer(experiment: Experiment, choices: Overrides, additions: Additions) -> Trainer:
    config = experiment.config.overridden(choices) if choices else experiment.config
    corpora = validation_corpora(experiment.task, experiment.data)
    validation.check_select_by(corpora, config.train, experiment.benchmarks)
    if config.train.minutes and additions.takes_steps:
        raise UserError(
            "Under train.minutes the steps are not known when the optimizer is made. Make it a "
            "function of the schedule alone, or give train.steps."
        )
    if config.train.tracker:
        trackers.library(config.train.tracker)
    batches = experiment.data.batches
    return fitting.fitted_trainer(config, experiment.task, batches, experiment.steps, additions)


def run(
    experiment: Experiment,
    trainer: Trainer,
    folder: RunFolder,
    callbacks: Sequence[Callback],
    start: Start,
    new_facts: Mapping[str, Any] | None,
) -> Run:
    """Claims the folder and trains. `new_facts` are for a new run's `run.json`, or else None."""
    config, data, lease = experiment.config, experiment.data, Lease(folder)
    corpora = validation_corpora(experiment.task, data)
    compute = config.how_to_compute(training=False)
    validator = validation.Validator(trainer, corpora, compute, experiment.benchmarks)
    settings, additions = without_secrets(config), trainer.additions
    choices = {
        "train.accumulate": trainer.config.microbatches,
        "mesh.fsdp": trainer.mesh.shape["fsdp"],
    }
    facts = {"fingerprints": data.fingerprints, **resume.machine_facts(choices)}
    facts |= {"own_optimizer": additions.optimizer is not None, "added_losses": [*additions.losses]}

    def claim() -> None:
        lease.acquire()
        if new_facts is None:
            folder.write_settings(settings)
            folder.update_facts(**facts, saved=True)
        else:
            folder.begin(settings, experiment.task.files(data), {**facts, **new_facts})

    try:
        cluster.on_first_host(claim)
        if not folder.has(CONFIG):
            raise UserError(f"This host cannot see {folder}. Choose a folder that all hosts share.")
        if new_facts is not None:
            experiment.frozen.save(folder)
        with _tracking(config.train, folder) as tracker:
            loop = Loop(trainer, data.batches, validator, folder, lease, callbacks, tracker)
            progress = loop.run(start, experiment.frozen.weights)
            scores = finishing.finish(experiment, folder, progress, validator, choices)
            if tracker:
                numbers = {k: v for k, v in scores.items() if isinstance(v, int | float)}
                tracker.add({"step": progress.step} | {f"best_{k}": v for k, v in numbers.items()})
        return Run(folder.path, scores)
    finally:
        lease.release()


@contextlib.contextmanager
def _tracking(config: TrainConfig, folder: RunFolder) -> Iterator[trackers.Tracker | None]:
    """The first host's tracker. One that is new to a run gets the rows so far."""
    if not (config.tracker and cluster.is_first_host()):
        yield None
        return
    keys, earlier_rows = folder.facts.get("trackers", {}), []
    if config.tracker not in keys:
        keys[config.tracker], earlier_rows = uuid.uuid4().hex, read_rows(folder)
        folder.update_facts(trackers=keys)
    name, settings = folder.path.rpartition("/")[2], comparison.summary(folder).settings
    tracked = trackers.TrackedRun(keys[config.tracker], config.tracker_project, name, settings)
    with trackers.Tracker(config.tracker, tracked) as tracker:
        for row in earlier_rows:
            tracker.add(row)
        yield tracker
