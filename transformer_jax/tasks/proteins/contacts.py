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
from transformer_jax.data.tokenizers.tokenizer import Tokenizer
from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import run_encoder
from transformer_jax.layers.attention import probe
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import Batch, Result, Task
from transformer_jax.tasks.inputs import texts_of
from transformer_jax.tasks.text.embedding import SentenceEmbedding
from transformer_jax.tasks.text.encoder_inputs import attention_on_text, max_text_length
from transformer_jax.utils.flax import nnx

NEIGHBOURS = 6
"""Residues that are nearer than this along the chain touch anyway, and are not printed."""


class Contacts(Task[TextEncoder]):
    name = "contacts"
    body = "encoder"
    head = None
    plot = "contact map"

    def build(self, rngs: nnx.Rngs, compute: Compute) -> TextEncoder:
        return TextEncoder(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

    def attention(
        self, model: TextEncoder, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        return attention_on_text(model, self.tokenizer, given)

    def predict(
        self, model: TextEncoder, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        if not self.setup.model.contact_head:
            raise UserError(
                "This model has no contact head. Use facebook/esm2_t6_8M_UR50D or its like."
            )
        rows, max_length = [], max_text_length(self.tokenizer, self.context)
        for number, text in zip(inputs, texts_of(inputs), strict=True):
            ids = self.tokenizer.encode(fasta.residues(text, f"Input {number + 1}"))
            if len(ids) > max_length:
                raise UserError(
                    f"Input {number + 1} has {len(ids)} residues, and {max_length} fit. Cut it."
                )
            rows.append({"ids": self.tokenizer.frame(ids)[0]})
        sizes = (len(row["ids"]) - 1 for row in rows)
        maps = zip(run_encoder(_contacts, model, mesh, rows), sizes, strict=True)
        return [{"contacts": x[1:n, 1:n].astype(float).round(5).tolist()} for x, n in maps]

    def brief(self, result: Result) -> np.ndarray:
        return np.array(result["contacts"], np.float32)

    def show(self, given: Any, result: Result) -> str:
        """The pairs of residues that probably touch, numbered from 1."""
        pairs = np.argwhere(np.triu(self.brief(result), NEIGHBOURS) >= self.setup.decode.threshold)
        return " ".join(f"{i + 1}-{j + 1}" for i, j in pairs)

    def for_export(self) -> tuple[str, Tokenizer, DecodeConfig]:
        return SentenceEmbedding.name, self.tokenizer, self.setup.decode


@jax.jit
def _contacts(model: TextEncoder, batch: Batch) -> Float[Array, "batch length length"]:
    """A logistic regression on the attention maps, symmetrised and with APC (Rao et al., 2021)."""
    views = probe.attention_weights(model, lambda m: m.hidden(batch["ids"], batch["real"]))
    layers = views["encoder"]
    positions = jnp.arange(batch["ids"].shape[1])
    is_residue = (positions > 0) & (positions < batch["real"].sum(axis=1, keepdims=True) - 1)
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
