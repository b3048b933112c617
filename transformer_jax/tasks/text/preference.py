"""Direct preference optimisation (Rafailov et al., 2023), on a chosen and a rejected answer."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats import sources
from transformer_jax.data.formats.tables import Record
from transformer_jax.data.pipeline import chat
from transformer_jax.data.pipeline.batches import BatchSize
from transformer_jax.data.pipeline.preferences import REJECTED, PreferenceEncoder, Preferences
from transformer_jax.data.pipeline.store import Store
from transformer_jax.data.pipeline.token_stream import RecordEncoder
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.layers import auxiliary
from transformer_jax.layers.dropout import Key
from transformer_jax.layers.parameters import Role
from transformer_jax.models.cost import Work
from transformer_jax.models.text import LanguageModel
from transformer_jax.tasks.base import (
    Batch,
    Loss,
    Samples,
    Scores,
    Setup,
    Task,
    TaskAssets,
    TrainingData,
)
from transformer_jax.tasks.text.batching import TOKEN_ARRAYS, Batching, WholeExamples
from transformer_jax.tasks.text.language_model import LanguageModelling
from transformer_jax.tasks.text.prompts import PromptFormat
from transformer_jax.tasks.token_values import logprobs_of, token_values
from transformer_jax.utils.flax import nnx

ARRAYS = (*TOKEN_ARRAYS, "weights")


class Preference(LanguageModelling):
    name = "preference"
    aliases = ("dpo",)
    fields = sources.PREFERENCES
    weighs = None  # type: ignore[assignment]
    has_reference = True
    higher_is_better = ("accuracy", "logprob_accuracy", "margin")

    @classmethod
    def variant(cls, data: DataConfig) -> type[Task]:
        return cls

    @classmethod
    def prepare(
        cls, setup: Setup, size: BatchSize, seed: int, known: TaskAssets | None
    ) -> tuple[Self, TrainingData]:
        if not setup.model.pretrained:
            raise UserError(
                "The task preference tunes a trained model. Add model.pretrained=MODEL."
            )
        return super().prepare(setup, size, seed, known)

    @classmethod
    def encoder_for(cls, tokenizer: Tokenizer, rules_version: int) -> type[RecordEncoder]:
        return PreferenceEncoder

    @functools.cached_property
    def prompt_format(self) -> PromptFormat:
        if chat.has_template(self.tokenizer):
            return PromptFormat(self.tokenizer, answers=True, is_chat=True)
        line_feed = self.tokenizer.encode("\n")
        return PromptFormat(self.tokenizer, self.start_ids, line_feed, answers=True)

    @property
    def batching(self) -> Batching:
        def examples(store: Store, selection: Any) -> Any:
            return Preferences(store, self.prompt_format.before, self.context, selection)

        arrays = *TOKEN_ARRAYS, *(REJECTED + name for name in ARRAYS)
        return WholeExamples(self.setup, examples, "scored by their end", arrays)

    def work(self, batch: Batch) -> Work:
        work = super().work(batch)
        return dataclasses.replace(work, passes=work.passes * 2)

    def as_row(self, example: Record) -> dict[str, Any]:
        return super().as_row(example) | {"prompt": json.loads(example[0])}

    def sample_prompt(self, example: Record) -> str:
        return next(m["content"] for m in json.loads(example[0]) if m["role"] == "user")

    def loss(
        self,
        model: LanguageModel,
        batch: Batch,
        dropout_key: Key = None,
        label_smoothing: float = 0.0,
    ) -> Loss:
        """-log sigmoid of the margin. Label smoothing is the share of pairs taken to be swapped."""
        rows = {name: _interleaved(batch[name], batch[REJECTED + name]) for name in ARRAYS}
        gaps, reference_gaps = self._gaps(model, rows, dropout_key), 0.0
        if (reference := self._reference(model)) is not None:
            with auxiliary.collect():  # The reference's own are dropped.
                reference_gaps = self._gaps(reference, rows, None)  # type: ignore[assignment]
        margins = self.setup.tuning.beta * (gaps - jax.lax.stop_gradient(reference_gaps))
        is_pair = jnp.arange(1, gaps.shape[1] + 1) <= batch["segments"].max(axis=1, keepdims=True)

        def summed(x: Array) -> Array:
            return jnp.sum(x, where=is_pair, dtype=jnp.float32)

        total, swapped = summed(jax.nn.softplus(-margins)), summed(jax.nn.softplus(margins))
        objective = (1 - label_smoothing) * total + label_smoothing * swapped
        metrics = {"accuracy": margins > 0, "logprob_accuracy": gaps > 0, "margin": margins}
        return Loss(objective, total, summed(is_pair), jax.tree.map(summed, metrics))

    def _gaps(self, model: LanguageModel, rows: Batch, key: Key) -> Float[Array, "batch pairs"]:
        """The log-probability of each chosen answer, less that of the rejected one."""
        logprobs = token_values(
            lambda targets, logits: logprobs_of(targets, logits)[..., None],
            [model.output_layer(self.hidden(model, rows, key))],
            rows["targets"],
            rows["weights"],
            model.vocabulary,
        )[..., 0]
        by_segment = functools.partial(jax.ops.segment_sum, num_segments=logprobs.shape[1] + 1)
        answers = jax.vmap(by_segment)(logprobs, rows["segments"])[:, 1:]  # Segment 0 is padding.
        answers = answers.reshape(len(answers) // 2, 2, -1)
        return answers[:, 0] - answers[:, 1]

    def _reference(self, model: LanguageModel) -> LanguageModel | None:
        """A model that was never tuned has none, and is scored by its own log-probabilities."""
        if not model.config.lora_rank:
            return getattr(model, "reference", None)

        def without_lora(weight: nnx.Param) -> nnx.Param | None:
            return None if weight.get_metadata().get("role") == Role.LORA else weight

        return jax.tree.map(without_lora, model, is_leaf=lambda x: isinstance(x, nnx.Variable))  # type: ignore[no-any-return]

    def assess(
        self, model: LanguageModel, mesh: Mesh, examples: Sequence[Record], loss: float
    ) -> tuple[Scores, Samples]:
        return {}, []  # Its scores are the metrics of the loss.


def _interleaved(chosen: Array, rejected: Array) -> Array:
    """Each row of chosen answers and then its row of rejected ones, which stay on one device."""
    length = max(chosen.shape[1], rejected.shape[1])
    sides = [jnp.pad(x, ((0, 0), (0, length - x.shape[1]))) for x in (chosen, rejected)]
    return jnp.stack(sides, axis=1).reshape(-1, length)
