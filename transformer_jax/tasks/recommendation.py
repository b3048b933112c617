"""The next item for a history, by a causal model as in SASRec (Kang and McAuley, 2018)."""

import functools
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from transformer_jax import sharding
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.histories import History, read_histories, split_items
from transformer_jax.data.io.files import digest
from transformer_jax.data.pipeline.batches import Batches, BatchSize, ExampleBatches
from transformer_jax.data.pipeline.examples import Listed
from transformer_jax.data.tokenizers.spelling import Spelled
from transformer_jax.errors import UserError, printable
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.batching import in_batches, power_of_two
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.layers.dropout import Key
from transformer_jax.models.cost import Work
from transformer_jax.models.text import LanguageModel
from transformer_jax.tasks import attention_views
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import (
    Batch,
    Loss,
    Result,
    Samples,
    Scores,
    Setup,
    Task,
    TaskAssets,
    TrainingData,
    sample_indices,
)
from transformer_jax.tasks.loss import token_loss
from transformer_jax.tasks.text.batching import token_shapes
from transformer_jax.utils.flax import nnx

log = logging.getLogger(__name__)

TOP = 10
MAX_VALIDATED = 5000
MIN_REPEAT_SHARE = 0.01
"""If a smaller share of the items in the histories are repeats, no item is recommended twice."""


class Recommendation(Task[LanguageModel]):
    name = "recommendation"
    body = "item decoder"
    reads_text, splits_itself = False, True
    plot = "ranking"
    higher_is_better = (f"ndcg_{TOP}", f"hit_rate_{TOP}")

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        """Each history's last item is for testing, and the one before for validation."""
        data = setup.data
        if data.valid:
            raise UserError("Each history's last two items are held out. Leave data.valid out.")
        histories = read_histories(data.training_path, data)
        train = [
            history._replace(items=history.items[:-2] or history.items) for history in histories
        ]
        valid = [
            history._replace(items=history.items[:-1])
            for history in histories
            if len(history.items) > 2
        ]
        if not valid or not (usable := [history for history in train if len(history.items) > 1]):
            raise UserError("No history in data.train has four items. Check data.columns.")
        counts = Counter(item for history in train for item in history.items)
        items = (
            known.facts["items"]
            if known
            else sorted({i for history in histories for i in history.items})
        )
        repeats = (
            1 - sum(len(set(history.items)) for history in train) / counts.total()
            >= MIN_REPEAT_SHARE
        )
        facts = {"items": items, "counts": [counts[item] for item in items], "repeats": repeats}
        task = cls(setup, TaskAssets(None, facts))
        if data.test:  # Report bad test data before training.
            task.read(data.test, data)
        log.info("%s histories of %s items.", f"{len(histories):,}", f"{len(items):,}")
        windows = Listed(
            [window for history in usable for window in task._windows(task._ids(history))]
        )
        batches = ExampleBatches(windows, size, task.context, data.pack, seed)
        digests = {"data.train": digest([history.items for history in histories])}
        return task, TrainingData(batches, valid[:: -(-len(valid) // MAX_VALIDATED)], digests)

    @classmethod
    def sketch(cls, setup: Setup, size: BatchSize) -> tuple[Self, Batch]:
        task = cls(setup, TaskAssets(None, {"items": range(setup.model.vocabulary or 10_000)}))
        return task, token_shapes(setup, size)

    @property
    def vocabulary(self) -> int:
        return len(self.facts["items"])

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.facts["items"])}

    def _ids(self, history: History) -> list[int]:
        if unknown := [item for item in history.items if item not in self._numbers]:
            raise UserError(
                f"{history.where}: the item {unknown[0]!r} is unknown to this model. Remove it."
            )
        return [self._numbers[item] for item in history.items]

    def _windows(self, ids: list[int]) -> Iterator[dict[str, Any]]:
        """Cuts a history into training examples, starting from its latest items."""
        for stop in range(len(ids), 1, -self.context):
            part = ids[max(stop - self.context - 1, 0) : stop]
            yield {
                "inputs": part[:-1],
                "targets": part[1:],
                "weights": np.ones(len(part) - 1, np.float32),
            }

    def read(self, spec: str, config: DataConfig) -> list[History]:
        """The histories of three items or more. The last item of each is to be predicted."""
        histories = read_histories(spec, config)
        if not (scorable := [history for history in histories if len(self._ids(history)) > 2]):
            raise UserError(f"No history in {spec} has three items. Check data.columns.")
        if len(scorable) < len(histories):
            log.warning("%d histories are too short to score.", len(histories) - len(scorable))
        return scorable

    def batches(self, examples: Sequence[History], size: BatchSize) -> Batches:
        windows = [next(self._windows(self._ids(history))) for history in examples]
        for window in windows:
            window["weights"][:-1] = 0
        return ExampleBatches(Listed(windows), size, self.context, self.setup.data.pack)

    def build(self, rngs: nnx.Rngs, compute: Compute) -> LanguageModel:
        return LanguageModel(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

    def work(self, batch: Batch) -> Work:
        return LanguageModel.work(self.setup.model, self.vocabulary, batch["inputs"].shape[1])

    def loss(
        self,
        model: LanguageModel,
        batch: Batch,
        dropout_key: Key = None,
        label_smoothing: float = 0.0,
    ) -> Loss:
        hidden = model.hidden(batch["inputs"], batch["segments"], dropout_key=dropout_key)
        output = model.output_layer(hidden)
        return token_loss(output, batch["targets"], batch["weights"], label_smoothing)

    def _probabilities(
        self, model: LanguageModel, mesh: Mesh, histories: Sequence[list[int]]
    ) -> Iterator[np.ndarray]:
        for first in range(0, len(histories), 1024):
            rows = [{"ids": ids[-self.context :]} for ids in histories[first : first + 1024]]
            widths = [min(power_of_two(len(row["ids"]), 16), self.context) for row in rows]
            yield from in_batches(
                lambda batch, _: _next_item(model, batch), mesh, rows, widths, lambda _: 128
            )

    def _without_seen(self, scores: np.ndarray, history: list[int]) -> np.ndarray:
        scores = np.array(scores, np.float32)
        scores[[] if self.facts["repeats"] else history] = -1
        return scores

    def _history(self, number: int, value: Any) -> History:
        items = split_items(value) if isinstance(value, str) else list(map(str, value))
        if not items:
            raise UserError(f"Input {number + 1} has no item. Give at least one.")
        whole = isinstance(value, str) and value.strip() in self._numbers
        return History((value.strip(),) if whole else tuple(items), f"Input {number + 1}")

    def predict(
        self, model: LanguageModel, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        histories, results = [self._ids(self._history(*item)) for item in inputs.items()], []
        for history, probabilities in zip(
            histories, self._probabilities(model, mesh, histories), strict=True
        ):
            scores = self._without_seen(probabilities, history)
            best = [
                n
                for n in np.argsort(-scores, kind="stable")[: decode.top_k or TOP]
                if scores[n] >= 0
            ]
            results.append(
                {
                    "items": [
                        {"item": self.facts["items"][n], "score": float(scores[n])} for n in best
                    ]
                }
            )
        return results

    def assess(
        self, model: LanguageModel, mesh: Mesh, examples: Sequence[History], loss: float
    ) -> tuple[Scores, Samples]:
        """The last item's rank among all items. A tie counts against it."""
        histories, counts = list(map(self._ids, examples)), np.array(self.facts["counts"])
        ranks = []
        for ids, probabilities in zip(
            histories,
            self._probabilities(model, mesh, [ids[:-1] for ids in histories]),
            strict=True,
        ):
            both = (self._without_seen(scores, ids[:-1]) for scores in (probabilities, counts))
            ranks.append([np.sum(x >= x[ids[-1]]) if x[ids[-1]] >= 0 else np.inf for x in both])
        scores = {}
        for name, x in zip(("", "popularity_"), np.transpose(ranks), strict=True):
            scores[f"{name}ndcg_{TOP}"] = float(np.mean((x <= TOP) / np.log2(x + 1)))
            scores[f"{name}hit_rate_{TOP}"] = float(np.mean(x <= TOP))
        shown = {i: examples[i].items[:-1] for i in sample_indices(len(examples))}
        return scores, [
            {
                "history": ", ".join(shown[i][-8:]),
                "output": self.show(None, result),
                "next": examples[i].items[-1],
            }
            for i, result in zip(
                shown, self.predict(model, mesh, shown, DecodeConfig(top_k=5)), strict=True
            )
        ]

    def attention(
        self, model: LanguageModel, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        history = self._history(0, given)
        attention_views.check_length(len(history.items), self.context)
        items = Spelled.each(history.items)
        return attention_views.labelled(
            attention_views.weights_of_one(model, [self._ids(history)]), decoder=(items, items)
        )

    def is_one(self, inputs: Any) -> bool:
        """A history is a text or a list of items. Several are a list of lists."""
        is_list = isinstance(inputs, list | tuple) and all(str(x) in self._numbers for x in inputs)
        return isinstance(inputs, str) or (is_list and bool(inputs))

    def brief(self, result: Result) -> list[str]:
        return [one["item"] for one in result["items"]]

    def show(self, given: Any, result: Result) -> str:
        return "\t".join(map(printable, self.brief(result)))


@jax.jit
def _next_item(model: LanguageModel, batch: Batch) -> Float[Array, "batch items"]:
    hidden, last = model.hidden(batch["ids"], batch["real"]), batch["real"].sum(axis=1) - 1
    return sharding.constrain(jax.nn.softmax(model.logits(hidden[jnp.arange(len(last)), last])))
