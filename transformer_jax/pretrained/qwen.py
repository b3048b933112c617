"""Qwen2 and Qwen2.5, with biases on queries, keys and values; and Qwen3, which norms its heads."""

from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import windows
from transformer_jax.pretrained.family import Json, with_defaults
from transformer_jax.pretrained.llama import ATTENTION_BIAS, KEYS, Llama, decoder_classes


class Qwen(Llama):
    """What the generations share. Only their last layers may have a window."""

    keys = with_defaults(KEYS, vocabulary=151_936, kv_heads=32, feed_forward=22016, context=32768)
    only = Llama.only | {"dual_chunk_attention_config": None, "use_mrope": False}

    def settings(self, config: Json) -> dict[str, Any]:
        settings, first = super().settings(config), config.get("max_window_layers", 28)
        size = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        return settings | windows.window_settings(
            self, config, settings["layers"], size, lambda layer: size and layer >= first
        )

    def config(self, model: ModelConfig) -> dict[str, Any]:
        types = windows.layer_types(model)
        has_window = windows.SLIDING in types
        return super().config(model) | {
            "layer_types": types,
            "use_sliding_window": has_window,
            "sliding_window": model.window if has_window else None,
            "max_window_layers": types.count(windows.FULL),
        }


class Qwen2(Qwen):
    name = "qwen2"
    architectures = decoder_classes("Qwen2")
    fixed = Llama.fixed | {"attention_bias": True, "attention_output_bias": False}
    imposes_tokenizer = True


class Qwen3(Qwen):
    name = "qwen3"
    architectures = decoder_classes("Qwen3")
    fixed = Llama.fixed | {"qk_norm": True}
    keys = with_defaults(Qwen.keys, head_size=128) | ATTENTION_BIAS
