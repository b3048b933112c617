"""A new run that goes on from a checkpoint of another, and by default cools its rate down."""

import logging
from collections.abc import Sequence
from typing import Any

from transformer_jax.config import sizing
from transformer_jax.config.schema import Config, Overrides, Source
from transformer_jax.data.config import general_key
from transformer_jax.errors import UserError
from transformer_jax.runs import resume, train
from transformer_jax.runs.experiment import Experiment
from transformer_jax.training import checkpoints
from transformer_jax.training.additions import Additions
from transformer_jax.training.callbacks import Callback
from transformer_jax.training.checkpoints import Checkpoint, Progress
from transformer_jax.training.optimizer import OptimizerConfig, make_schedule
from transformer_jax.training.origins import SavedRun, open_run
from transformer_jax.training.run_folder import RunFolder
from transformer_jax.utils.settings import flatten

log = logging.getLogger(__name__)

COOLDOWN_SHARE = 0.2
"""The default length of a cooldown, as a share of the steps before it."""
BRANCH_SETTINGS = (
    *sizing.LENGTH,
    *resume.SCORING,
    *("train.select_by", "train.label_smoothing", "model.dropout", "model.attention_dropout"),
    *(f"optimizer.{name}" for name in OptimizerConfig.model_fields if name != "name"),
)
"""With `resume.MAY_CHANGE`, the settings that leave the state and the place in the data valid."""
DATA = ("data.train", "data.valid")


def branch(
    source: Source,
    folder: RunFolder,
    overrides: Overrides,
    cooldown: bool,
    additions: Additions,
    callbacks: Sequence[Callback],
) -> train.Run:
    """Starts the branch in `folder`, or resumes it if it is there already."""
    if (parent := open_run(source)) is None:
        raise UserError(f"{source} is neither a run nor one's checkpoints/STEP. Check the path.")
    if checkpoints.saved_steps(folder):
        origin = folder.facts.get("branch", {})
        if origin.get("run") != parent.folder.path or parent.step not in (None, origin["step"]):
            raise UserError(f"{folder} holds another run. Choose another --out for the branch.")
        request = resume.request_on(resume.saved_config(folder), overrides)
        return train.train(request, folder, additions, callbacks)

    train.check_free(folder, {})
    start = parent.checkpoint()
    if cooldown and not additions.follows_schedule:
        raise UserError("A cooldown needs an optimizer that is a function of the schedule.")
    changes = flatten(overrides)
    config = _config(resume.saved_config(parent.folder), start.progress, changes, cooldown)
    request = resume.request_on(
        config, {k: changes[k] for k in changes if k not in BRANCH_SETTINGS}
    )
    other_data = DATA if any(general_key(key) in DATA for key in changes) else ()
    experiment, trainer = train.continued(request, config, parent.folder, additions, other_data)
    _check(experiment, parent, start)
    train.check_free(folder, experiment.task.files(experiment.data))
    log.info("Branching from step %d of %s.", start.step, parent.folder)
    facts = {"branch": {"run": parent.folder.path, "step": start.step}}
    return train.run(experiment, trainer, folder, callbacks, start, facts)


def _config(saved: Config, progress: Progress, changes: Overrides, cooldown: bool) -> Config:
    """The parent's config, with the branch's length and schedule."""
    before, asked = saved.flat(), saved.overridden(changes).flat()
    for key in changes.keys() & asked.keys():
        may_change = general_key(key).startswith(BRANCH_SETTINGS + resume.MAY_CHANGE)
        if asked[key] != before.get(key) and not may_change:
            raise UserError(
                f"A branch keeps its checkpoint's state and place in the data, so {key} cannot "
                "change. For that, start a new run with model.pretrained=CHECKPOINT."
            )
    settings: dict[str, Any] = {"train.steps": progress.steps}
    if cooldown:
        rate = float(make_schedule(saved.optimizer, progress.steps)(progress.step))
        if rate < 1e-6 * saved.optimizer.learning_rate and "optimizer.learning_rate" not in changes:
            raise UserError(
                f"The learning rate is 0 at step {progress.step}: the run has cooled down. "
                "Branch from an earlier checkpoint, or give optimizer.learning_rate."
            )
        settings = {
            "train.steps": progress.step + max(round(COOLDOWN_SHARE * progress.step), 1),
            "optimizer.learning_rate": rate or saved.optimizer.learning_rate,
            "optimizer.schedule": "trapezoid",
            "optimizer.warmup": 0,
            "optimizer.cooldown_start": progress.step,
            "optimizer.floor": 0,
        }
    own = {key: value for key, value in changes.items() if key in BRANCH_SETTINGS}
    return saved.overridden(settings).overridden(own)


def _check(experiment: Experiment, parent: SavedRun, start: Checkpoint) -> None:
    if experiment.steps <= start.step and not experiment.config.train.minutes:
        raise UserError(
            f"The branch starts at step {start.step} and would end at step {experiment.steps}. "
            "Raise train.steps: the length counts the steps before the checkpoint too."
        )
    if not experiment.task.has_labels_of(parent.facts):
        raise UserError(
            f"This data has other labels than {parent.folder}. Start a new run with "
            f"model.pretrained={parent.path}."
        )
