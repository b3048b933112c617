"""BART."""

from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.bert import POST_NORM
from transformer_jax.pretrained.family import Family, Json, Link, attention, blocks

PARTS = {
    **attention("mixer", "self_attn", "q_proj k_proj v_proj out_proj"),
    "mixer_norm": "self_attn_layer_norm",
    **attention("cross_attention", "encoder_attn", "q_proj k_proj v_proj out_proj"),
    "cross_attention_norm": "encoder_attn_layer_norm",
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
SHARED = {"attention_heads": 16, "ffn_dim": 4096}
"""Their encoder and decoder can differ in these, and ours cannot."""


def _stack(name: str) -> dict[str, str]:
    return blocks(name, f"~{name}.layers", PARTS) | {
        f"{name}_stem.positions": f"~{name}.embed_positions",
        f"{name}_stem.norm": f"~{name}.layernorm_embedding",
    }


class Bart(Family):
    name, base = "bart", "model."
    architectures = dict.fromkeys(("summarisation", "translation"), "BartForConditionalGeneration")
    fixed = POST_NORM | {"output_bias": True}
    keys = {
        "vocabulary": ("vocab_size", 50265),
        "layers": ("encoder_layers", 12),
        "decoder_layers": ("decoder_layers", 12),
        "width": ("d_model", 1024),
        "heads": ("encoder_attention_heads", 16),
        "feed_forward": ("encoder_ffn_dim", 4096),
        "context": ("max_position_embeddings", 1024),
        "activation": ("activation_function", "gelu"),
        "scale_embeddings": ("scale_embedding", False),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("dropout", 0.1),
    }
    only = {"normalize_before": False, "add_final_layer_norm": False}
    unused_positions = 2
    modules = {
        "embedding": "~shared|~encoder.embed_tokens|~decoder.embed_tokens",
        **_stack("encoder"),
        **_stack("decoder"),
        "output": "lm_head",
    }
    ignored = r"(en|de)coder\.version"

    def settings(self, config: Json) -> dict[str, Any]:
        for key, default in SHARED.items():
            if config.get(f"decoder_{key}", default) != config.get(f"encoder_{key}", default):
                raise self.unsupported(f"decoder_{key}", "another than its encoder's")
        settings = super().settings(config)
        # Unlike RoBERTa's, its config leaves the unused positions out of the count.
        return settings | {"context": settings["context"] + self.unused_positions}

    def config(self, model: ModelConfig) -> dict[str, Any]:
        config = super().config(model) | {"max_position_embeddings": model.context}
        return config | {f"decoder_{key}": config[f"encoder_{key}"] for key in SHARED}

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        if weight == "output_bias":
            return Link(("final_logits_bias",), row=True, optional=True)
        return super().link(weight, model)
