"""GPT-2."""

import dataclasses

from transformer_jax.models.config import ModelConfig
from transformer_jax.pretrained.family import Family, Link, attention, blocks, fused


class Gpt2(Family):
    name, base = "gpt2", "transformer."
    architectures = {
        "language-model": "GPT2LMHeadModel",
        "classification": "GPT2ForSequenceClassification",
    }
    fixed = {
        "positions": "learned",
        "norm": "layer",
        "attention_bias": True,
        "feed_forward_bias": True,
    }
    keys = {
        "vocabulary": ("vocab_size", 50257),
        "layers": ("n_layer", 12),
        "width": ("n_embd", 768),
        "heads": ("n_head", 12),
        "feed_forward": ("n_inner", None),
        "context": ("n_positions", 1024),
        "activation": ("activation_function", "gelu_new"),
        "norm_epsilon": ("layer_norm_epsilon", 1e-5),
        "scale_scores": ("scale_attn_weights", True),
        "tie_embeddings": ("tie_word_embeddings", True),
        "dropout": ("resid_pdrop", 0.1),
    }
    only = {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False}
    modules = {
        "embedding": "~wte",
        "decoder_stem.positions": "~wpe",
        **blocks(
            "decoder",
            "~h",
            {
                **attention("mixer", "attn", "c_attn c_attn c_attn c_proj"),
                "mixer_norm": "ln_1",
                "feed_forward.up": "mlp.c_fc",
                "feed_forward.down": "mlp.c_proj",
                "feed_forward_norm": "ln_2",
            },
        ),
        "decoder.norm": "~ln_f",
        "output": "lm_head",
        "head.classes.labels": "score",
    }
    ignored = r"h\.\d+\.attn\.(masked_)?bias"

    def link(self, weight: str, model: ModelConfig) -> Link | None:
        """Its matrices are [inputs, outputs], with queries, keys and values side by side."""
        link = super().link(weight, model)
        if ".blocks." not in weight:
            return link
        link = fused(link, weight, "query key value")
        return link and dataclasses.replace(link, transposed=link.kernel)
