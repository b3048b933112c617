"""ModernBERT."""

from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import rope, windows
from transformer_jax.pretrained.bert import encoder_classes
from transformer_jax.pretrained.family import Family, Json, Link, attention, blocks, fused

POOLINGS = {"cls": "first", "mean": "mean"}
HEAD = {"pool": "head.dense", "norm": "head.norm", "labels": "classifier"}


class ModernBert(Family):
    name, base = "modernbert", "model."
    architectures = encoder_classes("ModernBert")
    fixed = {
        "positions": "rotary",
        "norm": "layer",
        "embedding_norm": True,
        "first_norm": False,
        "gated": True,
        "pooler": "normed",
    }
    keys = {
        "vocabulary": ("vocab_size", 50368),
        "layers": ("num_hidden_layers", 22),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "feed_forward": ("intermediate_size", 1152),
        "context": ("max_position_embeddings", 8192),
        "activation": ("hidden_activation", "gelu"),
        "norm_epsilon": ("norm_eps", 1e-5),
        "norm_bias": ("norm_bias", False),
        "attention_bias": ("attention_bias", False),
        "feed_forward_bias": ("mlp_bias", False),
        "pooler_bias": ("classifier_bias", False),
        "tie_embeddings": ("tie_word_embeddings", True),
    }
    only = {"decoder_bias": True, "rope_scaling": None, "is_causal": False}
    modules = {
        "embedding": "~embeddings.tok_embeddings",
        "encoder_stem.norm": "~embeddings.norm",
        **blocks(
            "encoder",
            "~layers",
            {
                **attention("mixer", "attn", "Wqkv Wqkv Wqkv Wo"),
                "mixer_norm": "attn_norm",
                "feed_forward.gate": "mlp.Wi",
                "feed_forward.up": "mlp.Wi",
                "feed_forward.down": "mlp.Wo",
                "feed_forward_norm": "mlp_norm",
            },
        ),
        "encoder.norm": "~final_norm",
        **{
            f"head.{kind}.{ours}": theirs
            for kind in ("classes", "tags", "spans")
            for ours, theirs in HEAD.items()
        },
        "head.words.transform": "head.dense",
        "head.words.norm": "head.norm",
        "head.words.output": "decoder",
        "head.words": "decoder",
    }

    def settings(self, config: Json) -> dict[str, Any]:
        settings = super().settings(config)
        activation = config.get("classifier_activation", "gelu")
        if activation != config.get("hidden_activation", "gelu"):
            raise self.unsupported("classifier_activation", activation)
        if (pooling := config.get("classifier_pooling", "cls")) not in POOLINGS:
            raise self.unsupported("classifier_pooling", pooling)
        rotary = rope.of_layer_type(config, windows.FULL, "global_rope_theta", 160_000.0)
        if rope.kind_of(rotary) != "default":
            raise self.unsupported("rope_type", rope.kind_of(rotary))
        settings |= {"classifier_pooling": POOLINGS[pooling], "rotary_base": rotary["rope_theta"]}
        rotary = rope.of_layer_type(config, windows.SLIDING, "local_rope_theta", 10_000.0)
        settings |= rope.window_base(self, rotary, settings)
        # A token reads half of `local_attention` on each side, and itself.
        size = config.get("local_attention", 128) // 2 + 1
        period = config.get("global_attn_every_n_layers", 3)
        return settings | windows.window_settings(
            self, config, settings["layers"], size, lambda layer: layer % period
        )

    def config(self, model: ModelConfig) -> dict[str, Any]:
        config = super().config(model)
        return config | {
            "classifier_activation": config["hidden_activation"],
            "classifier_pooling": "mean" if model.classifier_pooling == "mean" else "cls",
            "global_rope_theta": model.rotary_base,
            "local_rope_theta": model.window_rotary_base or model.rotary_base,
            "local_attention": 2 * (model.window - 1),
            "layer_types": windows.layer_types(model),
            "global_attn_every_n_layers": model.attention.count(",") + 1,  # for transformers 4
        }

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        return fused(super().link(weight, model), weight, "query key value", "gate up")
