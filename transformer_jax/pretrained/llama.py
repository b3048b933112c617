"""Llama 1, 2 and 3, and the models that share their config, such as SmolLM."""

from typing import Any

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.family import Family, Json, attention, blocks


class Llama(Family):
    name, base = "llama", "model."
    architectures = {"language-model": "LlamaForCausalLM"}
    fixed = {"positions": "rotary", "gated": True}
    keys = {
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
        "attention_bias": ("attention_bias", False),
        "feed_forward_bias": ("mlp_bias", False),
        "tie_embeddings": ("tie_word_embeddings", False),
    }
    only = {"rope_interleaved": False, "partial_rotary_factor": 1.0}
    modules = {
        "embedding": "~embed_tokens",
        **blocks(
            "decoder",
            "~layers",
            {
                **attention("mixer", "self_attn", "q_proj k_proj v_proj o_proj"),
                "mixer_norm": "input_layernorm",
                "feed_forward.gate": "mlp.gate_proj",
                "feed_forward.up": "mlp.up_proj",
                "feed_forward.down": "mlp.down_proj",
                "feed_forward_norm": "post_attention_layernorm",
            },
        ),
        "decoder.norm": "~norm",
        "output": "lm_head",
    }
    ignored = r".*rotary_emb\.inv_freq"

    def settings(self, config: Json) -> dict[str, Any]:
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        settings = super().settings({**config, **rope})
        kind = rope.get("rope_type", rope.get("type", "default"))
        if kind not in ("default", "linear", "llama3"):
            raise self.unsupported("rope_type", kind)
        if kind != "default":
            settings["rotary_factor"] = rope["factor"]
        if kind == "llama3":
            trained = rope["original_max_position_embeddings"]
            settings["rotary_band"] = (
                trained / rope["high_freq_factor"],
                trained / rope["low_freq_factor"],
            )
        return settings

    def config(self, model: ModelConfig) -> dict[str, Any]:
        rope = {"rope_type": "linear", "factor": model.rotary_factor}
        if model.rotary_band:
            trained = round(model.rotary_band[1])
            high, low = (trained / wavelength for wavelength in model.rotary_band)
            rope |= {"rope_type": "llama3", "original_max_position_embeddings": trained}
            rope |= {"low_freq_factor": low, "high_freq_factor": high}
        scaled = model.rotary_band or model.rotary_factor != 1
        return super().config(model) | {"rope_scaling": rope if scaled else None}
