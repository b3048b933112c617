"""A trained model, ready to be called."""

import functools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import jax
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.config import Config, Overrides, flatten, load_config
from transformer_jax.data.config import DataConfig
from transformer_jax.errors import UserError
from transformer_jax.models.blueprint import Blueprint, weights_of
from transformer_jax.tasks.base import Scores, Task, find_task
from transformer_jax.tasks.text import HELD_OUT
from transformer_jax.training import checkpoints
from transformer_jax.training.evaluation import Scorer
from transformer_jax.training.run_folder import CONFIG, RunFolder

log = logging.getLogger(__name__)

ADJUSTABLE = (
    *("decode.", "mesh.", "compute.", "precision", "model.context"),
    *("data.test", "data.valid", "data.columns", "data.encoding", "data.bleu_tokenizer"),
    *("data.cache", "data.pack", "train.batch_", "train.accumulate"),
)
"""The settings that mean something for a model that is already trained."""
THIS_MACHINE = {"mesh.data": None, "mesh.fsdp": 1, "mesh.tensor": 1, "compute.attention": "auto"}
LINES_AT_ONCE = 2048


class Predictor:
    """Call it on a text or a list of texts. `model` is the Flax module."""

    def __init__(self, config: Config, task: Task, mesh: Mesh, folder: RunFolder) -> None:
        self.config, self.task, self.mesh, self.folder = config, task, mesh, folder
        self.tokenizer = task.tokenizer
        compute = config.how_to_compute(training=False)
        self._blueprint = Blueprint(functools.partial(task.build, compute=compute))
        shapes, averaged = self._blueprint.placed(mesh), config.train.average > 0
        self.model = self._blueprint.merge(checkpoints.restore_best(folder, shapes, averaged))

    @classmethod
    def open(cls, place: str | os.PathLike[str], overrides: Overrides) -> "Predictor":
        folder = RunFolder(place)
        if (settings := folder.settings()) is None:
            raise UserError(
                f"{os.fspath(place)} is not a run folder: it has no {CONFIG} that `train` wrote. "
                "Check the path."
            )
        saved = load_config(Config(), settings).overridden(THIS_MACHINE)
        config = saved.overridden(overrides)
        if fixed := [
            key
            for key in flatten(overrides)
            if not key.startswith(ADJUSTABLE) and config.flat()[key] != saved.flat()[key]
        ]:
            raise UserError(f"{fixed[0]} cannot change once a model is trained. Leave it out.")
        config.check_mesh(jax.device_count(), training=False)
        task = find_task(config.task).restore(config, folder)
        return cls(config, task, sharding.make_mesh(config.mesh), folder)

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """An output for an input, or a list for a list. Options are the `decode.*` settings."""
        if isinstance(inputs, str):
            return self([inputs], **options)[0]
        return [self.task.brief(result) for result in self.predict(inputs, **options)]

    def predict(self, inputs: Iterable[Any], **options: Any) -> list[dict[str, Any]]:
        """The whole result for each input, as `predict --json` prints it."""
        decode = self.config.decode.updated(**options)
        inputs = [inputs] if isinstance(inputs, str) else list(inputs)
        return self.task.predict(self.model, self.mesh, dict(enumerate(inputs)), decode)

    def predict_lines(
        self, lines: Iterable[str], one_by_one: bool = False
    ) -> Iterator[tuple[str, dict[str, Any] | None]]:
        """Each line with its result, or with None if it is blank, in flat memory."""
        lines, first = iter(lines), 0
        while chunk := list(islice(lines, 1 if one_by_one else LINES_AT_ONCE)):
            inputs = {first + i: line for i, line in enumerate(chunk) if line.strip()}
            results = self.task.predict(self.model, self.mesh, inputs, self.config.decode)
            answers = dict(zip(inputs, results, strict=True))
            yield from ((line, answers.get(first + i)) for i, line in enumerate(chunk))
            first += len(chunk)

    def evaluate(self) -> Scores:
        """Scores `data.test`, or without one, the validation split."""
        examples = self._examples()
        loss, tokens = self.mean_loss(examples)
        scores = self.task.assess(self.model, self.mesh, examples, loss)[0]
        return {"examples": len(examples), "tokens": round(tokens), "loss": loss, **scores}

    def mean_loss(self, examples: Sequence[Any]) -> tuple[float, float]:
        """And the number of tokens or examples that it is over."""
        scorer = Scorer(self.task, self._blueprint, self.mesh, self.config.train.accumulate)
        return scorer(weights_of(self.model), self.task.batches(examples, self.config.train.batch))

    def _examples(self) -> Sequence[Any]:
        data = self.config.data
        if data.test:
            return self.task.read(data.test, data)
        log.warning("There is no data.test, so these are the scores of the validation split.")
        if data.valid:
            return self.task.read(data.valid, data)
        return self.task.read(self.folder / HELD_OUT, DataConfig())
