"""One vector for a text. This task only predicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax.sharding import Mesh

from transformer_jax.hardware.compute import Compute
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import embeddings
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.tasks.attention_views import View
from transformer_jax.tasks.base import Result, Task
from transformer_jax.tasks.inputs import texts_of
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
        vectors = embeddings(model, mesh, frame_texts(self.tokenizer, self.context, items))
        return [{"embedding": vector.tolist()} for vector in vectors]

    def brief(self, result: Result) -> np.ndarray:
        return np.array(result["embedding"], np.float32)

    def show(self, given: Any, result: Result) -> str:
        return " ".join(f"{value:.6g}" for value in result["embedding"])
