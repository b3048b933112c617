"""All the commands, with a task that gives a text any number of topics, and sigmoid attention."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh

import transformer_jax as tj
from transformer_jax import cli


@tj.register_attention
def sigmoid(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array
) -> tuple[jax.Array, jax.Array]:
    weights = jax.nn.sigmoid(query @ key.mT / query.shape[-1] ** 0.5) * mask
    return weights @ value, weights


class Example(NamedTuple):
    text: str
    topics: str  # Separated by spaces.


class Topics(tj.EncoderTask):
    name = "topics"
    head = "classes"
    per_example = ("targets", "weights")  # The other arrays have a value for each token.
    higher_is_better = ("accuracy",)

    @classmethod
    def read(cls, spec: str, config: Any) -> list[Example]:
        return [Example(*row) for row in tj.read_all(spec, config, Example._fields)]

    @classmethod
    def texts(cls, example: Example) -> list[str]:
        return [example.text]

    @classmethod
    def learn(cls, examples: Sequence[Example], facts: dict[str, Any]) -> dict[str, Any]:
        """The classes are stored with the run, and become `self.labels`."""
        return {"classes": sorted({topic for e in examples for topic in e.topics.split()})}

    def encode(self, examples: Sequence[Example]) -> Iterator[dict[str, Any]]:
        rows = self.framed(dict(enumerate(map(self.texts, examples))))
        for row, example in zip(rows, examples, strict=True):
            has_topic = np.isin(self.labels, example.topics.split())
            yield {"inputs": row["ids"], "targets": has_topic, "weights": 1.0}

    def loss(
        self,
        model: tj.TextEncoder,
        batch: Mapping[str, jax.Array],
        dropout_key: jax.Array | None = None,
        label_smoothing: float = 0.0,
    ) -> tj.Loss:
        logits = self.example_logits(model, batch, dropout_key)  # [rows, examples, topics]
        targets, weights = batch["targets"], batch["weights"]
        losses = optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=-1)
        is_right = ((logits > 0) == targets).all(axis=-1)
        total, right = (losses * weights).sum(), (is_right * weights).sum()
        return tj.Loss(total, total, weights.sum(), metrics={"accuracy": right})

    def predict(
        self, model: tj.TextEncoder, mesh: Mesh, inputs: Mapping[int, str], decode: Any
    ) -> list[dict[str, Any]]:
        logits = self.predict_logits(model, mesh, {n: [text] for n, text in inputs.items()})
        return [{"text": " ".join(np.array(self.labels)[row > 0])} for row in logits]

    def assess(
        self, model: tj.TextEncoder, mesh: Mesh, examples: Sequence[Example], loss: float
    ) -> tuple[dict[str, float], list[dict[str, str]]]:
        """Returns the scores, and no samples for the report."""
        inputs = {n: example.text for n, example in enumerate(examples)}
        results = self.predict(model, mesh, inputs, self.setup.decode)
        is_right = [
            set(result["text"].split()) == set(example.topics.split())
            for result, example in zip(results, examples, strict=True)
        ]
        return {"accuracy": float(np.mean(is_right))}, []


cli.main()
