"""One vector for a text. This task only predicts."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import run_encoder
from transformer_jax.models.encoder import TextEncoder, first_vectors
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import Batch, Result, Task, texts_of
from transformer_jax.tasks.text.encoder_inputs import attention_on_text, frame_texts
from transformer_jax.utils.flax import nnx


class SentenceEmbedding(Task[TextEncoder]):
    name = "embedding"
    aliases = ("embeddings", "feature-extraction")
    body = "encoder"
    head = None

    def build(self, rngs: nnx.Rngs, compute: Compute) -> TextEncoder:
        return TextEncoder(self.setup.model, self.vocabulary, compute=compute, rngs=rngs)

    def attention(
        self, model: TextEncoder, mesh: Mesh, given: Any, decode: DecodeConfig
    ) -> list[View]:
        return attention_on_text(model, self.tokenizer, given)

    def predict(
        self, model: TextEncoder, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        items = {number: [text] for number, text in zip(inputs, texts_of(inputs), strict=True)}
        vectors = run_encoder(
            _pooled, model, mesh, frame_texts(self.tokenizer, self.context, items)
        )
        return [{"embedding": vector.tolist()} for vector in vectors]

    def brief(self, result: Result) -> np.ndarray:
        return np.array(result["embedding"], np.float32)

    def show(self, given: Any, result: Result) -> str:
        return " ".join(f"{value:.6g}" for value in result["embedding"])


@jax.jit
def _pooled(model: TextEncoder, batch: Batch) -> jax.Array:
    hidden, real = model.hidden(batch["ids"], batch["real"]), batch["real"][..., None]
    if model.config.pooling == "first":
        vectors = first_vectors(hidden, batch["real"])
    else:
        vectors = jnp.sum(hidden * real, axis=1) / jnp.maximum(jnp.sum(real, axis=1), 1)
    if model.config.unit_embeddings:
        vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return sharding.constrain(vectors)
