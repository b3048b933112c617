"""Opens and checks the teacher of a run that distils one."""

import logging

from transformer_jax.config.schema import Config
from transformer_jax.data.pipeline import holdout
from transformer_jax.errors import UserError, redact
from transformer_jax.runs.opening import Opened, open_members
from transformer_jax.tasks.base import Task, TaskAssets, find_task
from transformer_jax.tasks.text.language_model import LanguageModelling
from transformer_jax.tasks.text.translation import Translation
from transformer_jax.training.origins import SavedRun

log = logging.getLogger(__name__)


def open_teacher(config: Config) -> Opened | None:
    """Opens `tuning.teacher` up to its weights, and refuses one of another kind."""
    if not (path := config.tuning.teacher):
        return None
    student = find_task(config.task)
    if student.has_reference or not issubclass(student, LanguageModelling | Translation):
        raise UserError(
            f"tuning.teacher is for language models and translators, and not for {student.name}."
        )
    if config.model.r_drop and config.model.dropout:
        raise UserError("tuning.teacher takes the place of R-Drop. Set model.r_drop=0.")
    try:
        (teacher,) = open_members([path], {})
    except UserError as error:
        raise UserError(f"tuning.teacher: {error}") from None
    if teacher.task.body != student.body:
        raise UserError(
            f"tuning.teacher={redact(path)} is a model for {teacher.task.name}, and cannot teach "
            f"{student.name}. Choose a teacher of the student's kind."
        )
    return teacher


def with_teachers_tokenizer(config: Config, teacher: Opened) -> tuple[Config, TaskAssets]:
    origin = teacher.origin
    path = origin.folder.path if isinstance(origin, SavedRun) else origin.path
    log.info("The student takes its teacher's tokenizer.")
    assets = TaskAssets(origin.tokenizer, {holdout.VERSION_FACT: holdout.VERSION})
    return config.replace(data=config.data.replace(tokenizer=path)), assets


def check_teacher(student: Task, teacher: Opened) -> None:
    """Refuses a teacher that cannot read the student's batches."""
    path, model = redact(teacher.origin.path), teacher.config.model
    own, taught = student.tokenizer, teacher.task.tokenizer
    if not own.has_tokens_of(taught):
        raise UserError(
            f"tuning.teacher={path} has another vocabulary than the student: {taught.size:,} "
            f"tokens beside {own.size:,}, or the same in another order. Leave data.tokenizer "
            "and model.pretrained out, so that the student takes the teacher's, or train on the "
            "teacher's outputs from `predict`."
        )
    if model.positions == "learned" and student.setup.model.row_length > model.context:
        raise UserError(
            f"tuning.teacher={path} has learned {model.context} positions. Set model.context to "
            "at most that."
        )
