"""Opens trained models up to their weights: their settings, their task and their origin."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax

from transformer_jax.config.schema import Config, Overrides, Source
from transformer_jax.data.config import DataConfig, general_key
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.errors import UserError
from transformer_jax.models.catalog import refuse_ignored
from transformer_jax.runs.ensembles import check_compatible
from transformer_jax.tasks.base import HELD_OUT, Task, TaskAssets, find_task
from transformer_jax.tasks.text.benchmarks import Benchmark, benchmark_for
from transformer_jax.training.origins import Origin, SavedRun, open_origin
from transformer_jax.utils.settings import flatten

ADJUSTABLE = (
    *("task", "decode.", "mesh.", "compute.", "precision"),
    *("model.context", "model.image_size", "model.pooling", "model.unit_embeddings"),
    *("data.test", "data.valid", "data.columns", "data.encoding", "data.bleu_tokenizer"),
    *("data.languages", "data.role_order", "tuning.beta"),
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
    if issubclass(task, Benchmark):  # Those were the columns of the training data.
        stored["data.columns"] = None
    saved = Config().overridden(stored)
    config = saved.overridden(requested)
    before = saved.flat()
    changed = {k: v for k, v in config.flat().items() if k in requested and v != before.get(k)}
    for key in changed:
        if not general_key(key).startswith(ADJUSTABLE):
            raise UserError(f"{key} cannot change once a model is trained. Leave it out.")
    refuse_ignored(task.body, config.model, changed)
    if config.model.positions == "learned" and config.model.context > saved.model.context:
        raise UserError(
            f"This model has learned {saved.model.context} positions, and knows nothing of "
            f"later ones. Set model.context to at most {saved.model.context}."
        )
    config.check_mesh(jax.device_count(), training=False)
    facts = origin.facts
    if isinstance(origin, SavedRun) and not facts:
        validation = functools.partial(_validation_records, origin, saved.data)
        facts, settings = task.upgrade(saved, validation)
        config = config.overridden({k: v for k, v in settings.items() if k not in requested})
    tokenizer = origin.tokenizer
    if requested.get("data.test"):  # The file is read as training would read it.
        if "task" not in requested and task.body == "decoder":
            benchmark = benchmark_for(config.data.test or "", config.data.replace(columns=None))
            if benchmark and not requested.get("data.columns"):
                return _open(path, {**requested, "task": benchmark.name})
        variant = task.variant(config.data.replace(train=config.data.test, corpora={}))
        if "task" not in requested and variant is not task and issubclass(variant, task):
            return _open(path, {**requested, "task": variant.name})
        if tokenizer and task.name != origin.task:
            tokenizer = task.adapt(tokenizer)
    return Opened(config, task(config, TaskAssets(tokenizer, facts)), origin)


def _validation_records(
    run: SavedRun, data: DataConfig, fields: tuple[str, ...]
) -> Iterator[Record]:
    """The first of a run's validation records, as far as they can be read without the network."""
    if not (data.valid and "://" in data.valid):
        spec, reading = (data.valid, data) if data.valid else (run.folder / HELD_OUT, DataConfig())
        with contextlib.suppress(UserError):
            yield from sources.open_shards(spec, reading, fields)[0].records()
