"""ViT."""

from collections.abc import Callable
from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import preprocessing
from transformer_jax.pretrained.family import Family, Json, Link, attention, blocks

PRE_NORM = {"norm": "layer", "attention_bias": True, "feed_forward_bias": True}
PARTS = {
    "mixer_norm": "layernorm_before",
    "feed_forward.up": "intermediate.dense",
    "feed_forward.down": "output.dense",
    "feed_forward_norm": "layernorm_after",
}
SHARED_KEYS = {
    "image_size": ("image_size", 224),
    "activation": ("hidden_act", "gelu"),
    "dropout": ("hidden_dropout_prob", 0.0),
}


class Vit(Family):
    name, base = "vit", "vit."
    architectures = {"image-classification": "ViTForImageClassification"}
    fixed = PRE_NORM | {"positions": "none", "pooling": "first"}
    keys = SHARED_KEYS | {
        "layers": ("num_hidden_layers", 12),
        "width": ("hidden_size", 768),
        "heads": ("num_attention_heads", 12),
        "feed_forward": ("intermediate_size", 3072),
        "patch_size": ("patch_size", 16),
        "norm_epsilon": ("layer_norm_eps", 1e-12),
    }
    only = {"num_channels": 3, "qkv_bias": True}
    modules = {
        "encoder_stem.patches": "~embeddings.patch_embeddings.projection",
        **blocks("encoder", "~encoder.layer", PARTS),
        **blocks(
            "encoder",
            "~encoder.layer",
            attention(
                "mixer", "attention", "attention.query attention.key attention.value output.dense"
            ),
        ),
        "encoder.norm": "~layernorm",
        "head.classes.labels": "classifier",
    }
    ignored = r"pooler\..*"
    reads_text = False

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        return {
            "encoder_stem.class_token": Link(("~embeddings.cls_token",), spare_axes=2),
            "encoder_stem.places": Link(("~embeddings.position_embeddings",), spare_axes=1),
        }.get(weight) or super().link(weight, model)

    def facts(self, read: Callable[[str], Json]) -> dict[str, Any]:
        return preprocessing.square_facts(self, read)

    def files(self, model: ModelConfig, facts: Json) -> dict[str, Any]:
        size = {"height": model.image_size, "width": model.image_size}
        return preprocessing.files("ViTImageProcessor", size, facts)
