"""One vector for a text. This task only predicts."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from transformer_jax import sharding
from transformer_jax.errors import UserError
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.encoders import run_encoder
from transformer_jax.models.encoder import TextEncoder, first_vectors
from transformer_jax.tasks.base import Batch, Result, texts_of
from transformer_jax.tasks.text.encoder_task import EncoderTask


def _refuse(*_: Any) -> NoReturn:
    raise UserError(
        "The task embedding only predicts. To train or score an encoder, use classification or "
        "masked-lm; `predict --task embedding` then gives that run's vectors."
    )


class SentenceEmbedding(EncoderTask):
    name = "embedding"
    aliases = ("embeddings", "feature-extraction")
    head = None
    read = texts = encode = assess = staticmethod(_refuse)  # type: ignore[assignment]

    def predict(
        self, model: Any, mesh: Mesh, inputs: Mapping[int, Any], decode: DecodeConfig
    ) -> list[Result]:
        items: dict[int, Sequence[str]] = {
            n: [t] for n, t in zip(inputs, texts_of(inputs), strict=True)
        }
        vectors = run_encoder(_pooled, model, mesh, self.framed(items))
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
