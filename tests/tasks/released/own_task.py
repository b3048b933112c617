"""The commands, with a task that gives a text any number of topics, and sigmoid attention."""

from collections import namedtuple
from typing import Any

import jax
import numpy as np
import optax

import transformer_jax as tj
from transformer_jax import cli

Example = namedtuple("Example", "text topics")


@tj.register_attention
def sigmoid(query: Any, key: Any, value: Any, mask: Any) -> tuple[jax.Array, jax.Array]:
    weights = jax.nn.sigmoid(query @ key.mT / query.shape[-1] ** 0.5) * mask
    return weights @ value, weights


class Topics(tj.EncoderTask):
    name, head = "topics", "classes"
    texts = staticmethod(lambda example: [example.text])

    @classmethod
    def read(cls, spec: str, config: Any) -> list[Example]:
        return [Example(*row) for row in tj.read_all(spec, config, Example._fields)]

    @classmethod
    def learn(cls, examples: list[Example], facts: dict) -> dict:
        return {"classes": sorted({name for e in examples for name in e.topics.split()})}

    def encode(self, examples: list[Example]) -> Any:
        for n, e in enumerate(examples):
            (row,) = self.framed({n: [e.text]})
            bits = sum(2**i for i, name in enumerate(self.labels) if name in e.topics.split())
            first = np.arange(len(row["ids"])) == 0
            yield {"inputs": row["ids"], "targets": first * bits, "weights": np.float32(first)}

    def loss(self, model: Any, batch: Any, key: Any = None, smoothing: float = 0) -> tj.Loss:
        truth = batch["targets"][..., None] >> np.arange(len(self.labels)) & 1
        each = optax.sigmoid_binary_cross_entropy(self.logits(model, batch, key), truth)
        total = (each.mean(axis=-1) * batch["weights"]).sum()
        return tj.Loss(total, total, batch["weights"].sum())

    def predict(self, model: Any, mesh: Any, inputs: dict, decode: Any) -> list[dict]:
        logits = self.predict_logits(model, mesh, {n: [text] for n, text in inputs.items()})
        return [{"text": " ".join(np.array(self.labels)[row > 0])} for row in logits]

    def assess(self, model: Any, mesh: Any, examples: list[Example], loss: float) -> Any:
        told = self.predict(model, mesh, {n: e.text for n, e in enumerate(examples)}, None)
        same = [told[n]["text"].split() == sorted(e.topics.split()) for n, e in enumerate(examples)]
        return {"accuracy": float(np.mean(same))}, []


cli.main()
