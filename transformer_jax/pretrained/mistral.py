"""Mistral: Llama without biases, and with one window in all layers, or none."""

from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.family import Json, with_defaults
from transformer_jax.pretrained.llama import KEYS, Llama, decoder_classes


class Mistral(Llama):
    name = "mistral"
    architectures = decoder_classes("Mistral")
    keys = with_defaults(KEYS, kv_heads=8, feed_forward=14336, context=131_072)
    only = Llama.only | {"layer_types": None}
    default_window: int | None = 4096

    def settings(self, config: Json) -> dict[str, Any]:
        size = config.get("sliding_window", self.default_window)
        return super().settings(config) | ({"attention": "window", "window": size} if size else {})

    def config(self, model: ModelConfig) -> dict[str, Any]:
        has_window = "window" in model.attention_names(model.layers)
        return super().config(model) | {"sliding_window": model.window if has_window else None}
