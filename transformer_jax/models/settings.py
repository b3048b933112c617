"""Which `model.*` settings each part reads. A model's `settings` joins those of its parts."""

import dataclasses

from transformer_jax.models.config import ModelConfig


@dataclasses.dataclass(frozen=True)
class UsedSettings:
    """Names of fields of `ModelConfig`."""

    architecture: frozenset[str]
    """They decide what the model computes, so an export must be able to state them."""
    options: frozenset[str]
    """They decide how it is trained, stored or applied."""

    def __or__(self, other: "UsedSettings") -> "UsedSettings":
        return UsedSettings(self.architecture | other.architecture, self.options | other.options)

    def __contains__(self, name: str) -> bool:
        return name in self.architecture or name in self.options


def uses(architecture: str = "", *, options: str = "", when: object = True) -> UsedSettings:
    """The settings with these names, separated by spaces, or none unless `when` is true."""
    return UsedSettings(*(frozenset(x.split() if when else ()) for x in (architecture, options)))


EVERY_MODEL = uses("width", options="pretrained family dropout")
TOKENS = uses("vocabulary context scale_embeddings", options="tie_embeddings")
"""Of a model with token embeddings. A checkpoint's tensors show whether its output is tied."""
GENERATOR = uses("output_bias scale_logits logit_divisor logit_cap")


def block_settings(config: ModelConfig) -> UsedSettings:
    mechanisms = set(config.attention.split(","))
    return (
        EVERY_MODEL
        | uses("attention heads kv_heads head_size attention_bias qk_norm")
        | uses("scale_scores score_cap feed_forward_layer")
        | uses("feed_forward activation gated feed_forward_bias norm norm_place residual")
        | uses("residual_multiplier")
        | uses(options="attention_dropout zero_outputs lora_rank")
        | uses("key_bias attention_output_bias", when=config.attention_bias)
        | uses("qk_norm_epsilon", when=config.qk_norm)
        | uses("score_scale", when=config.scale_scores)
        | uses("norm_bias", when=config.norm == "layer")
        | uses("norm_epsilon", when=config.norm != "none")
        | uses("window", when=mechanisms & {"window", "longformer"})
        | uses("global_tokens", when="longformer" in mechanisms)
        | uses("compression", when="compressed" in mechanisms)
    )


def stack_settings(config: ModelConfig) -> UsedSettings:
    rope, has_window = "rotary" in config.positions, "window" in config.attention.split(",")
    return (
        block_settings(config)
        | uses("layers positions embedding_skip first_norm experts")
        | uses("active_experts normalise_gates", options="balancing", when=config.experts)
        | uses("rotary_base rotary_factor rotary_band rotary_rates yarn_context", when=rope)
        | uses("yarn_turns yarn_gain", when=rope and config.yarn_context)
        | uses("window_rotary_base", when=rope and has_window)
        | uses("relative_buckets relative_reach", when=config.positions == "relative")
    )


def text_settings(config: ModelConfig) -> UsedSettings:
    """Of a stack that reads tokens through a `TextStem`."""
    return (
        stack_settings(config)
        | TOKENS
        | uses("token_types embedding_multiplier embedding_norm value_embeddings")
        | uses("sinusoids", when="sinusoidal" in config.positions)
    )
