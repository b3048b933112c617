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


def shape_keys(layers: int, width: int, heads: int, inner: int, activation: str) -> dict[str, Any]:
    """The keys that BART's relatives share, given a family's defaults."""
    return {
        "layers": ("encoder_layers", layers),
        "decoder_layers": ("decoder_layers", layers),
        "width": ("d_model", width),
        "heads": ("encoder_attention_heads", heads),
        "feed_forward": ("encoder_ffn_dim", inner),
        "activation": ("activation_function", activation),
    }


class TwoStacks(Family):
    """A family whose config sizes the encoder and the decoder apart. We need them to be equal."""

    def settings(self, config: Json) -> dict[str, Any]:
        for key in ("attention_heads", "ffn_dim"):
            if config.get(f"decoder_{key}") != config.get(f"encoder_{key}"):
                raise self.unsupported(f"decoder_{key}", "another than its encoder's")
        return super().settings(config)

    def config(self, model: ModelConfig) -> dict[str, Any]:
        decoder = {
            "decoder_attention_heads": model.heads,
            "decoder_ffn_dim": model.feed_forward_width,
        }
        return super().config(model) | decoder


class TextToText(TwoStacks):
    """The tables that BART, Marian and M2M-100 share."""

    base = "model."
    keys = shape_keys(12, 1024, 16, 4096, "gelu") | {
        "vocabulary": ("vocab_size", 50265),
        "context": ("max_position_embeddings", 1024),
        "scale_embeddings": ("scale_embedding", False),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("dropout", 0.1),
    }
    modules = {
        "embedding": "~shared|~encoder.embed_tokens|~decoder.embed_tokens",
        **blocks("encoder", "~encoder.layers", PARTS),
        **blocks("decoder", "~decoder.layers", PARTS),
        "output": "lm_head",
    }

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        if weight == "output_bias":
            return Link(("final_logits_bias",), spare_axes=1, optional=True)
        return super().link(weight, model)


class Bart(TextToText):
    name = "bart"
    architectures = {
        **dict.fromkeys(("summarisation", "translation"), "BartForConditionalGeneration"),
        "classification": "BartForSequenceClassification",
    }
    fixed = POST_NORM | {"output_bias": True}
    only = {"normalize_before": False, "add_final_layer_norm": False}
    unused_positions = 2
    modules = TextToText.modules | {
        "encoder_stem.positions": "~encoder.embed_positions",
        "encoder_stem.norm": "~encoder.layernorm_embedding",
        "decoder_stem.positions": "~decoder.embed_positions",
        "decoder_stem.norm": "~decoder.layernorm_embedding",
        "head.classes.pool": "classification_head.dense",
        "head.classes.labels": "classification_head.out_proj",
    }
    ignored = r"(en|de)coder\.version|final_logits_bias"  # A classifier has no use for the bias.

    def settings(self, config: Json) -> dict[str, Any]:
        settings = super().settings(config)
        # Unlike RoBERTa's, its config leaves the unused positions out of the count.
        return settings | {"context": settings["context"] + self.unused_positions}

    def config(self, model: ModelConfig) -> dict[str, Any]:
        return super().config(model) | {"max_position_embeddings": model.context}
