"""M2M-100, and NLLB, which has the same architecture."""

from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.bart import TextToText
from transformer_jax.pretrained.family import with_defaults
from transformer_jax.pretrained.vit import PRE_NORM


class M2M100(TextToText):
    name = "m2m_100"
    architectures = dict.fromkeys(
        ("translation", "summarisation"), "M2M100ForConditionalGeneration"
    )
    fixed = PRE_NORM | {"positions": "sinusoidal", "sinusoids": "fairseq"}
    keys = with_defaults(
        TextToText.keys, vocabulary=128_112, activation="relu", scale_embeddings=True
    )
    padding_id = 1  # Positions count on from it, and skip each token that has it.
    only = {"pad_token_id": padding_id}
    modules = TextToText.modules | {
        "encoder.norm": "~encoder.layer_norm",
        "decoder.norm": "~decoder.layer_norm",
    }
    ignored = r"(en|de)coder\.(version|embed_positions\.(weights|_float_tensor))"

    def config(self, model: ModelConfig) -> dict[str, Any]:
        layer_drop = {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
        return super().config(model) | self.only | layer_drop
