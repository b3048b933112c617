"""From a config to the parts of a block."""

import functools
from typing import Any

from transformer_jax.hardware.compute import Compute
from transformer_jax.layers.attention.multi_head import MultiHeadAttention
from transformer_jax.layers.experts.mixture import MixtureOfExperts
from transformer_jax.layers.feed_forward import FeedForward
from transformer_jax.layers.linear import Linear
from transformer_jax.layers.norms import LayerNorm, NoNorm, RMSNorm
from transformer_jax.layers.parameters import Role
from transformer_jax.models import own_parts
from transformer_jax.models.config import ModelConfig
from transformer_jax.utils.flax import nnx


def block_parts(
    config: ModelConfig,
    cross: bool,
    compute: Compute,
    rngs: nnx.Rngs,
    layer: int = 0,
    value_embedding: bool = False,
) -> dict[str, Any]:
    """The arguments of `Block` for a config."""
    attention = functools.partial(
        MultiHeadAttention,
        config.width,
        config.heads,
        kv_heads=config.kv_heads,
        head_size=config.head_size,
        bias=config.attention_bias and (True, config.key_bias, True, config.attention_output_bias),
        qk_norm=config.qk_norm,
        qk_norm_epsilon=config.qk_norm_epsilon,
        scale=config.score_scale if config.scale_scores else 1.0,
        score_cap=config.score_cap,
        dropout=config.attention_dropout if config.dropout else 0.0,
        zero_output=config.zero_outputs,
        compute=compute,
        rngs=rngs,
    )
    if own := own_parts.MIXERS.get(config.attention_names(layer + 1)[layer]):
        module = own_parts.build(own, config, compute=compute, rngs=rngs)
        mixer: nnx.Module = own_parts.OwnMixer(module, config.width)
    else:
        mechanism = config.mechanisms(layer + 1)[layer]
        mixer = attention(mechanism=mechanism, value_embedding=value_embedding)
    return {
        "mixer": mixer,
        "cross_attention": attention() if cross else None,
        "feed_forward": _feed_forward(config, compute, rngs),
        "norm": functools.partial(make_norm, config, rngs, keep_dtype=True),
        "pre_norm": config.norm_place != "post",
        "output_norms": config.norm_place == "both",
        "residual": config.residual,
        "residual_multiplier": config.residual_multiplier,
        "dropout": config.dropout,
        "remat_feed_forward": compute.remat == "feed_forward",
    }


def _feed_forward(config: ModelConfig, compute: Compute, rngs: nnx.Rngs) -> Any:
    if config.feed_forward_layer:
        own = own_parts.FEED_FORWARDS[config.feed_forward_layer]
        return own_parts.build(own, config, compute=compute, rngs=rngs)
    layer: Any = FeedForward
    if config.experts:
        layer = functools.partial(
            MixtureOfExperts,
            experts=config.experts,
            active=config.active_experts,
            normalise=config.normalises_gates,
        )
    return layer(
        config.width,
        config.feed_forward_width,
        activation=config.activation,
        gated=config.gated,
        bias=config.feed_forward_bias,
        zero_output=config.zero_outputs,
        compute=compute,
        rngs=rngs,
    )


def make_norm(
    config: ModelConfig,
    rngs: nnx.Rngs,
    width: int | None = None,
    epsilon: float | None = None,
    *,
    keep_dtype: bool = False,
) -> RMSNorm:
    """The norm that `model.norm` names, by default with the config's width and epsilon."""
    width, epsilon = width or config.width, epsilon or config.norm_epsilon
    if own := own_parts.NORMS.get(config.norm):
        return own_parts.build(own, width, epsilon=epsilon, rngs=rngs)  # type: ignore[no-any-return]
    if config.norm == "layer":
        return LayerNorm(width, epsilon, bias=config.norm_bias, keep_dtype=keep_dtype)
    return (RMSNorm if config.norm == "rms" else NoNorm)(width, epsilon, keep_dtype=keep_dtype)


def add_lora(blocks: nnx.Module, rank: int, rngs: nnx.Rngs) -> None:
    """Gives each `BLOCK_MATRIX` of the blocks a low-rank update, unless `rank` is 0."""
    for _, part in nnx.iter_modules(blocks):
        if rank and isinstance(part, Linear) and Role.BLOCK_MATRIX in part.kernel.role:
            part.add_lora(rank, rngs)
