"""T5, Flan-T5 and mT5."""

import dataclasses
from typing import Any, ClassVar

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.family import (
    ACTIVATIONS,
    Family,
    Json,
    Link,
    attention,
    blocks,
    with_defaults,
)


def _stack(name: str, last: int) -> dict[str, str]:
    parts = {
        **attention("mixer", "layer.0.SelfAttention", "q k v o"),
        "mixer_norm": "layer.0.layer_norm",
        **attention("cross_attention", "layer.1.EncDecAttention", "q k v o"),
        "cross_attention_norm": "layer.1.layer_norm",
        "feed_forward.gate": f"layer.{last}.DenseReluDense.wi_0",
        "feed_forward.up": f"layer.{last}.DenseReluDense.wi",
        "feed_forward.down": f"layer.{last}.DenseReluDense.wo",
        "feed_forward_norm": f"layer.{last}.layer_norm",
    }
    return blocks(name, f"{name}.block", parts) | {
        f"{name}.relative": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{name}.norm": f"{name}.final_layer_norm",
    }


class T5(Family):
    name, base = "t5", ""
    architectures = dict.fromkeys(("translation", "summarisation"), "T5ForConditionalGeneration")
    fixed = {"positions": "relative", "scale_scores": False}
    keys: ClassVar[dict[str, tuple[str, Any]]] = {
        "vocabulary": ("vocab_size", 32128),
        "layers": ("num_layers", 6),
        "decoder_layers": ("num_decoder_layers", None),
        "width": ("d_model", 512),
        "heads": ("num_heads", 8),
        "head_size": ("d_kv", 64),
        "feed_forward": ("d_ff", 2048),
        "context": ("n_positions", 512),
        "relative_buckets": ("relative_attention_num_buckets", 32),
        "relative_reach": ("relative_attention_max_distance", 128),
        "norm_epsilon": ("layer_norm_epsilon", 1e-6),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("dropout_rate", 0.1),
    }
    task_parameters = {"summarisation": "summarization"}
    modules = {
        "embedding": "shared|encoder.embed_tokens|decoder.embed_tokens",
        **_stack("encoder", 1),
        **_stack("decoder", 2),
        "output": "lm_head",
    }
    ignored = r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"

    def settings(self, config: Json) -> dict[str, Any]:
        kind = config.get("feed_forward_proj", "relu")
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        if activation not in ACTIVATIONS:
            raise self.unsupported("feed_forward_proj", kind)
        settings = super().settings(config)
        return settings | {
            "gated": kind.startswith("gated-"),
            "activation": ACTIVATIONS[activation],
            # Before transformers 5, this went with a tied output layer.
            "scale_logits": config.get("scale_decoder_outputs", settings["tie_embeddings"]),
        }

    def config(self, model: ModelConfig) -> dict[str, Any]:
        activation = next(name for name, ours in ACTIVATIONS.items() if ours == model.activation)
        kind = f"gated-{activation.removesuffix('_new')}" if model.gated else activation
        return super().config(model) | {
            "feed_forward_proj": kind,
            "tie_word_embeddings": model.scale_logits,
        }

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        link = super().link(weight, model)
        if link and model.gated and ".up." in weight:
            return dataclasses.replace(link, names=(link.names[0].replace(".wi.", ".wi_1."),))
        return link


class MT5(T5):
    name = "mt5"
    architectures = dict.fromkeys(T5.architectures, "MT5ForConditionalGeneration")
    keys = with_defaults(T5.keys, vocabulary=250_112, layers=8, heads=6, feed_forward=1024)

    def settings(self, config: Json) -> dict[str, Any]:
        """Its logits are never scaled, whatever the config says of a tied output layer."""
        settings = super().settings({"feed_forward_proj": "gated-gelu", **config})
        return settings | {"scale_logits": False}
