"""Swin."""

from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.family import Family, Json, Link, attention, blocks
from transformer_jax.pretrained.vit import PARTS, PRE_NORM, SHARED_KEYS, Vit

MIXER = attention("mixer.attention", "attention", "self.query self.key self.value output.dense")


class Swin(Vit):
    name, base = "swin", "swin."
    architectures = {"image-classification": "SwinForImageClassification"}
    fixed = PRE_NORM | {"positions": "none", "layers": 1}
    keys = SHARED_KEYS | {
        "stages": ("depths", (2, 2, 6, 2)),
        "width": ("embed_dim", 96),
        "patch_size": ("patch_size", 4),
        "window": ("window_size", 7),
        "norm_epsilon": ("layer_norm_eps", 1e-5),
    }
    only = Vit.only | {"use_absolute_embeddings": False}
    modules = {
        "encoder_stem.patches": "~embeddings.patch_embeddings.projection",
        "encoder_stem.norm": "~embeddings.norm",
        **blocks(
            "encoder.#", "~encoder.layers.#.blocks", PARTS | MIXER | {"mixer": "attention.self"}
        ),
        "encoder.#.merge": "~encoder.layers.#.downsample.reduction",
        "encoder.#.merge_norm": "~encoder.layers.#.downsample.norm",
        "norm": "~layernorm",
        "head.classes.labels": "classifier",
    }
    ignored = r".*relative_position_index"

    def settings(self, config: Json) -> dict[str, Any]:
        settings, heads = super().settings(config), config.get("num_heads", (3, 6, 12, 24))
        if list(heads) != [heads[0] * 2**stage for stage in range(len(heads))]:
            raise self.unsupported("num_heads", heads)
        inner = int(config.get("mlp_ratio", 4) * settings["width"])
        return settings | {
            "heads": heads[0],
            "feed_forward": inner,
            "stages": tuple(settings["stages"] or ()),
        }

    def config(self, model: ModelConfig) -> dict[str, Any]:
        heads = [model.heads * 2**stage for stage in range(len(model.stages or (1,)))]
        return super().config(model) | {
            "num_heads": heads,
            "mlp_ratio": model.feed_forward_width / model.width,
        }

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        link = Family.link(self, weight, model)
        if link and weight.endswith("mixer.table"):
            return Link((link.names[0].replace(".weight", ".relative_position_bias_table"),))
        return link
