"""Which residues of a folded protein touch, read off ESM-2's attention. This task only predicts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from transformer_jax import sharding
from transformer_jax.data.formats import fasta
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import run_encoder
from transformer_jax.layers.attention import probe
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.base import Batch, Result, texts_of
from transformer_jax.tasks.text.embedding import SentenceEmbedding

NEIGHBOURS = 6
"""Residues that are nearer than this along the chain touch anyway, and are not printed."""


class Contacts(SentenceEmbedding):
    name = "contacts"

    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        if not self.setup.model.contact_head:
            raise UserError(
                "This model has no contact head. Use facebook/esm2_t6_8M_UR50D or its like."
            )
        rows = []
        for number, text in zip(inputs, texts_of(inputs), strict=True):
            ids = self.tokenizer.encode(fasta.residues(text, f"Input {number + 1}"))
            if len(ids) > self.room:
                raise UserError(
                    f"Input {number + 1} has {len(ids)} residues, and {self.room} fit. Cut it."
                )
            rows.append({"ids": self.tokenizer.frame(ids)[0]})
        sizes = (len(row["ids"]) - 1 for row in rows)
        maps = zip(run_encoder(_contacts, model, mesh, rows), sizes, strict=True)
        return [{"contacts": own[1:n, 1:n].astype(float).round(5).tolist()} for own, n in maps]

    def brief(self, result: Result) -> np.ndarray:
        return np.array(result["contacts"], np.float32)

    def show(self, given: Any, result: Result) -> str:
        """The likely pairs, counted from 1."""
        pairs = np.argwhere(np.triu(self.brief(result), NEIGHBOURS) >= self.setup.decode.threshold)
        return " ".join(f"{i + 1}-{j + 1}" for i, j in pairs)

    def for_export(self) -> Any:
        return SentenceEmbedding.name, *super().for_export()[1:]


@jax.jit
def _contacts(model: TextEncoder, batch: Batch) -> Float[Array, "batch length length"]:
    """A logistic regression on every head's map: symmetric, less the product of its margins."""
    layers = probe.attention_weights(model, lambda m: m.hidden(batch["ids"], batch["real"]))[
        "encoder"
    ]
    places = jnp.arange(batch["ids"].shape[1])
    is_residue = (places > 0) & (places < batch["real"].sum(axis=1, keepdims=True) - 1)
    assert model.contacts is not None and model.contacts.bias is not None
    logits = model.contacts.bias[0]
    for weights, factors in zip(
        layers, model.contacts.kernel[...].reshape(len(layers), -1), strict=True
    ):
        maps = (weights + weights.mT) * (is_residue[:, :, None] & is_residue[:, None])[:, None]
        margins = maps.sum(axis=-1, keepdims=True)
        maps -= margins * margins.mT / jnp.maximum(margins.sum(axis=-2, keepdims=True), 1e-30)
        logits += jnp.sum(maps * factors[:, None, None], axis=1)
    return sharding.constrain(jax.nn.sigmoid(logits))
