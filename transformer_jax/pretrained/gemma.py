"""Gemma 2 and Gemma 3's text model: norms on both sides of each branch, and windows in turn."""

import dataclasses
from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import rope, windows
from transformer_jax.pretrained.family import Json, Link, with_defaults
from transformer_jax.pretrained.llama import (
    ATTENTION_BIAS,
    KEYS,
    Llama,
    block_modules,
    decoder_classes,
)

SHAPE = {"layers": 26, "width": 2304, "heads": 8, "kv_heads": 4, "head_size": 256}
SHAPE |= {"feed_forward": 9216, "tie_embeddings": True}


class Gemma(Llama):
    """What the generations share."""

    fixed = Llama.fixed | {"norm_place": "both", "scale_embeddings": True}
    keys = with_defaults(KEYS | ATTENTION_BIAS, **SHAPE) | {
        "activation": ("hidden_activation", "gelu_pytorch_tanh"),
        "logit_cap": ("final_logit_softcapping", None),
    }
    only = Llama.only | {"use_bidirectional_attention": False}
    modules = Llama.modules | block_modules(
        {
            "mixer_output_norm": "post_attention_layernorm",
            "feed_forward_norm": "pre_feedforward_layernorm",
            "feed_forward_output_norm": "post_feedforward_layernorm",
        }
    )

    def window_period(self, config: Json) -> int:
        """The last of each so many layers has no window."""
        return 2

    def settings(self, config: Json) -> dict[str, Any]:
        settings, period = super().settings(config), self.window_period(config)
        if (scalar := config.get("query_pre_attn_scalar", 256)) != settings["head_size"]:
            settings["score_scale"] = scalar**-0.5
        size = config.get("sliding_window", 4096)
        return settings | windows.window_settings(
            self, config, settings["layers"], size, lambda layer: (layer + 1) % period
        )

    def config(self, model: ModelConfig) -> dict[str, Any]:
        config = super().config(model)
        if model.activation == "gelu_tanh":  # Other programs know Gemma's by this name alone.
            config["hidden_activation"] = "gelu_pytorch_tanh"
        scalar = max(round(model.score_scale**-2), 1) if model.score_scale else model.head_dim
        return config | {
            "query_pre_attn_scalar": scalar,
            "layer_types": windows.layer_types(model),
            "sliding_window": model.window,
        }

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        link = super().link(weight, model)
        return link and dataclasses.replace(link, offset=int(weight.endswith(".scale")))


class Gemma2(Gemma):
    name = "gemma2"
    architectures = decoder_classes("Gemma2")
    keys = with_defaults(Gemma.keys, vocabulary=256_000, context=8192, logit_cap=30.0) | {
        "score_cap": ("attn_logit_softcapping", 50.0)
    }


class Gemma3(Gemma):
    name = "gemma3_text"
    architectures = decoder_classes("Gemma3Text") | {"language-model": "Gemma3ForCausalLM"}
    fixed = Gemma.fixed | {"qk_norm": True}
    keys = with_defaults(Gemma.keys, vocabulary=262_208, context=131_072)
    only = Gemma.only | {"attn_logit_softcapping": None}

    def window_period(self, config: Json) -> int:
        return int(config.get("sliding_window_pattern", 6))

    def rope_parameters(self, config: Json) -> Json:
        rotary = rope.of_layer_type(config, windows.FULL, "rope_theta", 1_000_000.0)
        return rotary | (config.get("rope_scaling") or {})

    def settings(self, config: Json) -> dict[str, Any]:
        settings = super().settings(config)
        rotary = rope.of_layer_type(config, windows.SLIDING, "rope_local_base_freq", 10_000.0)
        return settings | rope.window_base(self, rotary, settings)

    def config(self, model: ModelConfig) -> dict[str, Any]:
        base = model.window_rotary_base or model.rotary_base
        return super().config(model) | {"rope_local_base_freq": base}
