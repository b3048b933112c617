"""DETR, with a ResNet under the names that transformers or timm gives it."""

from collections.abc import Callable
from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained import preprocessing
from transformer_jax.pretrained.bart import PARTS, TwoStacks, shape_keys
from transformer_jax.pretrained.family import Json, blocks
from transformer_jax.pretrained.vit import PRE_NORM

RESNETS = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3)}
BACKBONE = "~backbone.conv_encoder.model"
LAYERS = {
    "narrow": ("layer.0", "conv1", "bn1"),
    "look": ("layer.1", "conv2", "bn2"),
    "widen": ("layer.2", "conv3", "bn3"),
    "shortcut": ("shortcut", "downsample.0", "downsample.1"),
}
"""transformers' name for each layer of a bottleneck, and timm's for its filter and its norm."""


def _resnet(width: int) -> dict[str, Any]:
    """transformers' config for our ResNet, without its depths."""
    sizes = {"embedding_size": width, "hidden_sizes": [4 * width * 2**n for n in range(4)]}
    strides = {"downsample_in_first_stage": False, "downsample_in_bottleneck": False}
    return sizes | strides | {"layer_type": "bottleneck", "hidden_act": "relu"}


def _backbone() -> dict[str, str]:
    layers = {"first": ("embedder.embedder", "conv1", "bn1")} | {
        f"stages.{n}.#.{ours}": (
            f"encoder.stages.{n}.layers.#.{theirs}",
            *(f"layer{n + 1}.#.{name}" for name in timms),
        )
        for n in range(4)
        for ours, (theirs, *timms) in LAYERS.items()
    }
    return {
        f"backbone.{ours}.{part}": f"{BACKBONE}.{theirs}.{name}|{BACKBONE}.{timm}"
        for ours, (theirs, *timms) in layers.items()
        for part, name, timm in zip(
            ("filter", "norm"), ("convolution", "normalization"), timms, strict=True
        )
    }


class Detr(TwoStacks):
    name, base = "detr", "model."
    architectures = {"detection": "DetrForObjectDetection"}
    fixed = PRE_NORM | {"norm_place": "post", "positions": "none"}
    keys = shape_keys(6, 256, 8, 2048, "relu") | {
        "queries": ("num_queries", 100),
        "dropout": ("dropout", 0.1),
    }
    only = {
        **{"dilation": False, "position_embedding_type": "sine", "auxiliary_loss": False},
        **{"class_cost": 1, "bbox_cost": 5, "giou_cost": 2, "eos_coefficient": 0.1},
        **{"bbox_loss_coefficient": 5, "giou_loss_coefficient": 2},
    }
    modules = {
        **_backbone(),
        "projection": "~input_projection",
        "queries": "~query_position_embeddings",
        **blocks("encoder", "~encoder.layers", PARTS),
        **blocks("decoder", "~decoder.layers", PARTS),
        "norm": "~decoder.layernorm",
        "head.objects.labels": "class_labels_classifier",
        "head.boxes.layers.#": "bbox_predictor.layers.#",
    }
    ignored = r".*num_batches_tracked"
    reads_text = False

    def settings(self, config: Json) -> dict[str, Any]:
        inner = config.get("backbone_config") or {"backbone": config.get("backbone", "resnet50")}
        if inner.get("model_type") != "resnet":
            if (name := inner.get("backbone", inner.get("model_type"))) not in RESNETS:
                raise self.unsupported("backbone", name)
            return super().settings(config) | {"resnet": RESNETS[name]}
        width = inner.get("embedding_size", 64)
        for key, value in _resnet(width).items():
            if inner.get(key, value) != value:
                raise self.unsupported(key, inner[key])
        depths = tuple(inner.get("depths", RESNETS["resnet50"]))
        return super().settings(config) | {"resnet": depths, "resnet_width": width}

    def config(self, model: ModelConfig) -> dict[str, Any]:
        backbone = {"model_type": "resnet", "depths": model.resnet, "out_features": ["stage4"]}
        inner = _resnet(model.resnet_width) | backbone
        return super().config(model) | {"backbone_config": inner, "use_timm_backbone": False}

    def more_settings(self, read: Callable[[str], Json]) -> dict[str, Any]:
        size = read(preprocessing.FILE).get("size", 800)
        if not isinstance(size, int):
            shortest, longest = size.get("shortest_edge", 0), size.get("longest_edge")
            if longest != shortest * 5 // 3:
                raise self.unsupported("size", size)
            size = shortest
        return {"image_size": size}

    def facts(self, read: Callable[[str], Json]) -> dict[str, Any]:
        return preprocessing.pixel_facts(self, read(preprocessing.FILE))

    def files(self, model: ModelConfig, facts: Json) -> dict[str, Any]:
        size = {"shortest_edge": model.image_size, "longest_edge": model.image_size * 5 // 3}
        return preprocessing.files("DetrImageProcessor", size, facts)
