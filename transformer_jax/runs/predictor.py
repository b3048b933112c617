"""A trained model, ready to be called."""

import functools
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from transformer_jax import sharding
from transformer_jax.config.schema import Config, Overrides
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import fasta, sources
from transformer_jax.data.formats.sources import gather
from transformer_jax.data.formats.tables import Record
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.models.blueprint import Blueprint, weights_of
from transformer_jax.models.catalog import model_class, refuse_ignored
from transformer_jax.pretrained import export
from transformer_jax.report import pictures, plots
from transformer_jax.report.attention import AttentionMaps
from transformer_jax.tasks.base import HELD_OUT, Result, Scores, Task, TaskAssets, find_task
from transformer_jax.tasks.text.translation import SAMPLE_PAIRS, Translation
from transformer_jax.training import memory
from transformer_jax.training.evaluation import Evaluator
from transformer_jax.training.origins import Origin, SavedRun, open_origin
from transformer_jax.utils.settings import flatten
from transformer_jax.utils.storage import absolute

log = logging.getLogger(__name__)

ADJUSTABLE = (
    *("task", "decode.", "mesh.", "compute.", "precision"),
    *("model.context", "model.image_size", "model.pooling", "model.unit_embeddings"),
    *("data.test", "data.valid", "data.columns", "data.encoding", "data.bleu_tokenizer"),
    *("data.prefix", "data.season", "data.cache", "data.pack", "train.batch_", "train.accumulate"),
)
"""The settings that mean something for a model that is already trained."""
LINES_AT_ONCE = 2048
MAX_CHARACTERS = 10_000_000
"""The limit for one input, and roughly for the lines that are read at once."""


class Predictor:
    """A trained model, as `load` returns it. `model` is the Flax module.

    Call it on an input or a list of inputs, as in `tj.load("runs/en-de")("A dog.", beams=4)`.
    """

    def __init__(self, config: Config, task: Task, origin: Origin) -> None:
        self.config, self.task, self.origin = config, task, origin
        self.tokenizer, self.mesh = task.assets.tokenizer, sharding.make_mesh(config.mesh)
        compute = config.how_to_compute(training=False)
        self._blueprint = Blueprint(functools.partial(task.build, compute=compute))
        shapes = self._shapes(compute.dtype)
        int8, roles = config.precision == "int8", self._blueprint.roles
        memory.check_weights_fit(shapes, int8)
        weights = {
            # Waiting for each matrix frees its unquantised copy before the next is read.
            name: jax.block_until_ready(Int8Matrix.of(x))
            if int8 and roles[name].is_quantised
            else x
            for name, x in origin.weights(shapes, roles, new_head=False)
        }
        self.model = self._blueprint.merge(weights)

    def _shapes(self, matrix_type: Any) -> dict[str, jax.ShapeDtypeStruct]:
        shapes, roles = self._blueprint.sharded_shapes(self.mesh), self._blueprint.roles
        return {
            n: x.update(dtype=matrix_type) if roles[n].is_matrix else x for n, x in shapes.items()
        }

    @classmethod
    def open(cls, path: str | os.PathLike[str], overrides: Overrides) -> "Predictor":
        requested = {
            key: value
            for key, value in flatten(overrides).items()
            if (key, value) != ("precision", "auto")
        }
        origin = open_origin(path, requested.get("task"))
        task = find_task(requested.get("task") or origin.task)
        saved = Config().overridden(origin.settings(task.name) | {"task": task.name})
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
        return cls(config, task(config, TaskAssets(origin.tokenizer, facts)), origin)

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """An output for an input, or a list for a list. Options are the `decode.*` settings."""
        outputs = [self.task.brief(result) for result in self.predict(inputs, **options)]
        return outputs[0] if self.task.is_one(inputs) else outputs

    def predict(self, inputs: Any, **options: Any) -> list[Result]:
        """The whole result for each input, as `predict --json` prints it."""
        numbered = dict(enumerate(self._listed(inputs)))
        decode = self.config.decode.updated(**options)
        return self._results(numbered, decode)

    def _results(self, inputs: dict[int, Any], decode: DecodeConfig) -> list[Result]:
        for number, item in inputs.items():
            parts = item if isinstance(item, tuple) else (item,)
            if sum(len(part) for part in parts if isinstance(part, str)) > MAX_CHARACTERS:
                raise UserError(
                    f"Input {number + 1} has over {MAX_CHARACTERS:,} characters. Split it."
                )
        results = self.task.predict(self.model, self.mesh, inputs, decode)
        return [
            {"id": item.name, **result} if isinstance(item, fasta.Protein) else result
            for item, result in zip(inputs.values(), results, strict=True)
        ]

    def _listed(self, inputs: Any) -> list[Any]:
        if self.task.is_one(inputs):
            return [inputs]
        is_path = isinstance(inputs, str | os.PathLike)
        return list(self.task.inputs_at(os.fspath(inputs)) if is_path else inputs)

    def input_at(self, path: str) -> Any:
        """Reads a whole file as one input."""
        found = list(self.task.inputs_at(path))
        if len(found) > 1 and (self.task.takes_files or isinstance(found[0], fasta.Protein)):
            raise UserError(f"{path} holds {len(found)} inputs. Give one.")
        return "\n".join(found)

    def stream(self, given: Any, write: Callable[[str], Any] | None = None, **options: Any) -> None:
        """Writes one input's output as it is generated, by default to standard output."""
        write = write or functools.partial(print, end="", flush=True, file=sys.stdout)
        self.task.stream(self.model, self.mesh, given, self.config.decode.updated(**options), write)

    def predict_lines(self, lines: Iterable[str]) -> Iterator[tuple[str, Result | None]]:
        """Each line with its result, or with None if it is blank, reading lines in chunks."""
        first, min_cost = 0, MAX_CHARACTERS // LINES_AT_ONCE
        for chunk in gather(lines, min_cost * LINES_AT_ONCE, lambda line: max(len(line), min_cost)):
            inputs = {first + i: line for i, line in enumerate(chunk) if line.strip()}
            results = self._results(inputs, self.config.decode)
            answers = dict(zip(inputs, results, strict=True))
            yield from ((line, answers.get(first + i)) for i, line in enumerate(chunk))
            first += len(chunk)

    def plot(self, inputs: Any, path: str | os.PathLike[str]) -> list[Result]:
        """Draws the results, such as a detector's boxes, and returns them."""
        inputs = self._listed(inputs)
        pictures.check_suffix(os.fspath(path))
        draw = plots.drawing(self.task, len(inputs))
        results = self.predict(inputs)
        pictures.save(draw(self.task, inputs, results), os.fspath(path))
        return results

    def attention(self, given: Any, **options: Any) -> AttentionMaps:
        """The attention weights of every layer and head on one input."""
        decode = self.config.decode.updated(**options)
        return AttentionMaps(self.task.attention(self.model, self.mesh, given, decode))

    def export(self, out: str | os.PathLike[str]) -> None:
        """Writes a new folder that transformers loads."""
        folder = Path(absolute(out))
        if (
            "://" in os.fspath(out)
            or folder.is_file()
            or (folder.is_dir() and any(folder.iterdir()))
        ):
            raise UserError(
                f"{os.fspath(out)} is in use or not local. Export to a new local folder."
            )
        if self.config.precision == "int8":
            raise UserError("An export holds the weights as they are. Leave precision=int8 out.")
        name, tokenizer, decode = self.task.for_export()
        model = self.config.model.replace(vocabulary=tokenizer and self.task.vocabulary)
        # The matrices in memory may be rounded to the compute type, so they are read again.
        is_run = isinstance(self.origin, SavedRun)
        stored_type = "float32" if is_run else self.origin.settings(self.task.name)["precision"]
        shapes = self._shapes(jnp.dtype(stored_type))
        exact = dict(self.origin.weights(shapes, self._blueprint.roles, new_head=False))
        family = export.find_family(model, name, model_class(self.task.body, model))
        export.export(
            folder,
            family,
            name,
            model,
            decode,
            exact,
            tokenizer,
            self.task.labels,
            self.task.facts,
            self.config.data.prefix.strip(),
        )

    def evaluate(self) -> Scores:
        """Scores `data.test`, or without one, a run's validation split."""
        examples = self._examples()
        loss, weight = self.mean_loss(examples)
        counted = {self.task.weighs: round(weight)} if self.task.weighs else {}
        scores = self.task.assess(self.model, self.mesh, examples, loss)[0]
        return {"examples": len(examples), **counted, "loss": loss, **scores}

    def mean_loss(self, examples: Sequence[Any]) -> tuple[float, float]:
        """The mean loss, and the number of tokens or examples that it is over."""
        scorer = Evaluator(self.task, self._blueprint, self.mesh, self.config.train.microbatches)
        return scorer(weights_of(self.model), self.task.batches(examples, self.config.train.batch))

    def _examples(self) -> Sequence[Any]:
        data = self.config.data
        if data.test:
            return self.task.read(data.test, data)
        if self.task.splits_itself:
            return self.task.read(data.training_path, data)
        if not isinstance(self.origin, SavedRun):
            raise UserError("There is nothing to score. Add data.test=FILE to the command.")
        log.warning("There is no data.test, so these are the scores of the validation split.")
        if data.valid:
            return self.task.read(data.valid, data)
        return self.task.read(self.origin.folder / HELD_OUT, DataConfig())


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
