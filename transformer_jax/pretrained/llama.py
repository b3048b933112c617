"""Llama 1, 2 and 3, and the models that share their config, such as SmolLM.

Most of today's decoders are subclasses, which state what differs in these tables.
"""

from typing import Any, ClassVar

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import rope
from transformer_jax.pretrained.family import Family, Json, attention, blocks

KEYS: dict[str, tuple[str, Any]] = {
    "vocabulary": ("vocab_size", 32000),
    "layers": ("num_hidden_layers", 32),
    "width": ("hidden_size", 4096),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "feed_forward": ("intermediate_size", 11008),
    "context": ("max_position_embeddings", 2048),
    "rotary_base": ("rope_theta", 10_000.0),
    "activation": ("hidden_act", "silu"),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
}
"""The keys that all of Llama's relatives have."""
ATTENTION_BIAS = {"attention_bias": ("attention_bias", False)}


def decoder_classes(stem: str) -> dict[str, str]:
    return {
        "language-model": f"{stem}ForCausalLM",
        "classification": f"{stem}ForSequenceClassification",
    }


def block_modules(parts: dict[str, str]) -> dict[str, str]:
    """Table entries for parts of each block."""
    return blocks("decoder", "~layers", parts)


class Llama(Family):
    name, base = "llama", "model."
    architectures = decoder_classes("Llama")
    fixed: ClassVar[dict[str, Any]] = {"positions": "rotary", "gated": True}
    keys = KEYS | ATTENTION_BIAS | {"feed_forward_bias": ("mlp_bias", False)}
    only: ClassVar[dict[str, Any]] = {"rope_interleaved": False, "partial_rotary_factor": 1.0}
    modules = {
        "embedding": "~embed_tokens",
        **block_modules(
            {
                **attention("mixer", "self_attn", "q_proj k_proj v_proj o_proj"),
                "mixer.query_norm": "self_attn.q_norm",
                "mixer.key_norm": "self_attn.k_norm",
                "mixer_norm": "input_layernorm",
                "feed_forward.gate": "mlp.gate_proj",
                "feed_forward.up": "mlp.up_proj",
                "feed_forward.down": "mlp.down_proj",
                "feed_forward_norm": "post_attention_layernorm",
            },
        ),
        "decoder.norm": "~norm",
        "output": "lm_head",
        "head.classes.labels": "score",
    }
    ignored = r".*rotary_emb\.inv_freq"

    def rope_parameters(self, config: Json) -> Json:
        return (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})

    def settings(self, config: Json) -> dict[str, Any]:
        rotary = self.rope_parameters(config)
        settings = super().settings({**config, **rotary})
        if settings.get("qk_norm"):
            settings["qk_norm_epsilon"] = settings["norm_epsilon"]
        return settings | rope.scaling_settings(self, rotary, config, settings["context"])

    def config(self, model: ModelConfig) -> dict[str, Any]:
        return super().config(model) | {"rope_scaling": rope.scaling_config(model)}
