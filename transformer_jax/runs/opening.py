"""Opens trained models up to their weights: their settings, their task and their origin."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax

from transformer_jax.config.schema import Config, Overrides, Source
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.errors import UserError
from transformer_jax.models.catalog import refuse_ignored
from transformer_jax.runs.ensembles import check_compatible
from transformer_jax.tasks.base import HELD_OUT, Task, TaskAssets, find_task
from transformer_jax.tasks.text.translation import SAMPLE_PAIRS, Translation
from transformer_jax.training.origins import Origin, SavedRun, open_origin
from transformer_jax.utils.settings import flatten

ADJUSTABLE = (
    *("task", "decode.", "mesh.", "compute.", "precision"),
    *("model.context", "model.image_size", "model.pooling", "model.unit_embeddings"),
    *("data.test", "data.valid", "data.columns", "data.encoding", "data.bleu_tokenizer"),
    *("data.prefix", "data.season", "data.cache", "data.pack", "train.batch_", "train.accumulate"),
)
"""The settings that mean something for a model that is already trained."""
SHARED_WITH_DRAFT = ("mesh.", "compute.", "precision")


class Opened(NamedTuple):
    config: Config
    task: Task
    origin: Origin


def open_members(paths: Sequence[Source], overrides: Overrides) -> list[Opened]:
    """One model, or those of an ensemble. The first has the shortest of their contexts."""
    if not paths:
        raise UserError("The list of models is empty. Give at least one.")
    members = [_open(path, overrides) for path in paths]
    if len(members) > 1:
        check_compatible("An ensemble", [(x.origin.path, x.task) for x in members])
        if len({x.config.data.prefix for x in members}) > 1:
            raise UserError("An ensemble needs one data.prefix, and these models have several.")
        context = min(x.task.context for x in members)
        if context < members[0].task.context:
            members[0] = _open(paths[0], {**overrides, "model.context": context})
    return members


def open_draft(model: Opened) -> Opened | None:
    """The model that `decode.draft` names, on the same devices."""
    if not model.config.decode.draft:
        return None
    shared = {k: v for k, v in model.config.flat().items() if k.startswith(SHARED_WITH_DRAFT)}
    draft = _open(model.config.decode.draft, shared)
    check_compatible("decode.draft", [(x.origin.path, x.task) for x in (model, draft)])
    return draft


def _open(path: Source, overrides: Overrides) -> Opened:
    requested = {
        key: value
        for key, value in flatten(overrides).items()
        if (key, value) != ("precision", "auto")
    }
    origin = open_origin(path, requested.get("task"))
    task = find_task(requested.get("task") or origin.task)
    stored = flatten(origin.settings(task.name)) | {"task": task.name}
    saved = Config().overridden(stored)
    config = saved.overridden(requested)
    before = saved.flat()
    changed = {k: v for k, v in config.flat().items() if k in requested and v != before[k]}
    for key in changed:
        if not key.startswith(ADJUSTABLE):
            raise UserError(f"{key} cannot change once a model is trained. Leave it out.")
    refuse_ignored(task.body, config.model, changed)
    if config.model.positions == "learned" and config.model.context > saved.model.context:
        raise UserError(
            f"This model has learned {saved.model.context} positions, and knows nothing of "
            f"later ones. Set model.context to at most {saved.model.context}."
        )
    config.check_mesh(jax.device_count(), training=False)
    facts = origin.facts
    if issubclass(task, Translation) and isinstance(origin, SavedRun) and not facts:
        facts = task.sentence_facts(_validation_pairs(origin, saved.data))
        if saved.data.bleu_tokenizer == "13a" and "data.bleu_tokenizer" not in requested:
            config = config.overridden({"data.bleu_tokenizer": None})  # It was the default.
    return Opened(config, task(config, TaskAssets(origin.tokenizer, facts)), origin)


def _validation_pairs(run: SavedRun, data: DataConfig) -> list[Record]:
    """A sample of a run's validation pairs, for a run that does not record what it translates.

    Without any, it is taken for a translator of sentences, as most are.
    """
    if data.valid and "://" in data.valid:
        return []
    spec, reading = (data.valid, data) if data.valid else (run.folder / HELD_OUT, DataConfig())
    try:
        shards = sources.open_shards(spec, reading, sources.PAIRS)
        return list(itertools.islice(shards[0].records(), SAMPLE_PAIRS))
    except UserError:
        return []
