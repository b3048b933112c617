"""Mixtral, Qwen3-MoE and Granite-MoE: Llama's relatives with a mixture of experts in each block."""

import dataclasses
from typing import Any, ClassVar

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.family import Json, Link, fused, with_defaults
from transformer_jax.pretrained.llama import (
    ATTENTION_BIAS,
    KEYS,
    Llama,
    block_modules,
    decoder_classes,
)
from transformer_jax.pretrained.mistral import Mistral

EXPERTS = {"experts": ("num_local_experts", 8), "active_experts": ("num_experts_per_tok", 2)}


def expert_modules(theirs: str, names: str) -> dict[str, str]:
    """Llama's table, with their names for the router and the experts' gate, up and down."""
    ours = "router", "experts.gate", "experts.up", "experts.down"
    pairs = zip(ours, names.split(), strict=True)
    return Llama.modules | block_modules({f"feed_forward.{a}": f"{theirs}.{b}" for a, b in pairs})


class Mixture(Llama):
    """What they share. Their balancing loss is `active_experts` times ours."""

    fixed = Llama.fixed | {"normalise_gates": True}

    def settings(self, config: Json) -> dict[str, Any]:
        settings, factor = super().settings(config), config.get("router_aux_loss_coef", 0.001)
        return settings | {"balancing": (factor or 0) * settings["active_experts"]}

    def config(self, model: ModelConfig) -> dict[str, Any]:
        key, usual = self.keys["experts"]
        return super().config(model) | {
            key: model.experts or usual,  # A dense model is not of these families.
            "router_aux_loss_coef": model.balancing / model.active_experts,
        }

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        link = super().link(weight, model)
        return link and dataclasses.replace(link, kernel=False, stacked=".experts." in weight)


class Mixtral(Mixture, Mistral):
    name = "mixtral"
    architectures = decoder_classes("Mixtral")
    keys = with_defaults(Mistral.keys, rotary_base=1_000_000.0, norm_epsilon=1e-5) | EXPERTS
    only = Mistral.only | {"router_jitter_noise": 0.0}
    modules = expert_modules("block_sparse_moe", "gate experts.*.w1 experts.*.w3 experts.*.w2")
    default_window = None


class Qwen3Moe(Mixture, Mistral):
    """Like Mistral, and unlike Qwen3, it has one window in all layers, or none."""

    name = "qwen3_moe"
    architectures = decoder_classes("Qwen3Moe")
    fixed = Llama.fixed | {"qk_norm": True}
    keys = with_defaults(KEYS, vocabulary=151_936, layers=24, width=2048, kv_heads=4, context=32768)
    keys |= ATTENTION_BIAS | {
        "feed_forward": ("moe_intermediate_size", 768),
        "experts": ("num_experts", 128),
        "active_experts": ("num_experts_per_tok", 8),
        "normalise_gates": ("norm_topk_prob", False),
    }
    only: ClassVar[dict[str, Any]] = Mistral.only | {
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "dual_chunk_attention_config": None,
    }
    modules = expert_modules(
        "mlp", "gate experts.*.gate_proj experts.*.up_proj experts.*.down_proj"
    )

    def settings(self, config: Json) -> dict[str, Any]:
        window = {} if config.get("use_sliding_window") else {"sliding_window": None}
        experts = config.get("num_local_experts", 128)  # as transformers 5 writes it
        return super().settings({"num_experts": experts, **config, **window})

    def config(self, model: ModelConfig) -> dict[str, Any]:
        config = super().config(model)
        return config | {"use_sliding_window": config["sliding_window"] is not None}


class GraniteMoe(Mixture):
    name = "granitemoe"
    architectures: ClassVar[dict[str, str]] = {"language-model": "GraniteMoeForCausalLM"}
    keys = KEYS | ATTENTION_BIAS | EXPERTS
    keys |= {
        "score_scale": ("attention_multiplier", 1.0),
        "embedding_multiplier": ("embedding_multiplier", 1.0),
        "residual_multiplier": ("residual_multiplier", 1.0),
        "logit_divisor": ("logits_scaling", 1.0),
    }
    modules = expert_modules(
        "block_sparse_moe", "router.layer input_linear input_linear output_linear"
    )

    def settings(self, config: Json) -> dict[str, Any]:
        settings = super().settings(config)
        usual = (settings["head_size"] or settings["width"] // settings["heads"]) ** -0.5
        return settings | ({"score_scale": None} if settings["score_scale"] == usual else {})

    def config(self, model: ModelConfig) -> dict[str, Any]:
        scale = model.score_scale or model.head_dim**-0.5
        return super().config(model) | {"attention_multiplier": scale}

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        return fused(super().link(weight, model), weight, "gate up")
