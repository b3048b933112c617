"""The settings that make one block into any transformer."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import pydantic

from transformer_jax.errors import UserError
from transformer_jax.layers.attention.mechanisms.compressed import Compressed
from transformer_jax.layers.attention.mechanisms.custom import BUILT_IN, REGISTERED
from transformer_jax.layers.attention.mechanisms.full import FULL, Mechanism
from transformer_jax.layers.attention.mechanisms.linear import LinearAttention
from transformer_jax.layers.attention.mechanisms.window import Window
from transformer_jax.layers.attention.multi_head import check_heads
from transformer_jax.layers.feed_forward import Activation
from transformer_jax.layers.positions import Sinusoids
from transformer_jax.layers.recurrent import CellKind
from transformer_jax.models import own_parts
from transformer_jax.utils.settings import (
    Count,
    LargeCount,
    NonNegative,
    Positive,
    Rate,
    Settings,
    Whole,
)

Positions = Literal[
    "none", "sinusoidal", "learned", "rotary", "rotary+sinusoidal", "alibi", "relative"
]
Layers = Annotated[int, pydantic.Field(ge=1, le=1000)]


def shortest_turns(names: Sequence[str]) -> str:
    """The shortest `model.attention` that gives the layers these kinds of attention."""
    periods = range(1, len(names) + 1)
    return ",".join(names[: next(n for n in periods if names[n:] == names[:-n])])


class ModelConfig(Settings):
    """The `model.*` [settings](settings.md#model).

    Example:
        shape = tj.ModelConfig(layers=1, width=32, heads=4)
    """

    pretrained: str | None = None
    """A run folder, a Hugging Face folder or a hub name to start from. It decides the shape."""
    lora_rank: Whole = 0
    """Above 0, trains only low-rank updates of the blocks' matrices, and an encoder's head."""
    family: str | None = None
    """The published family that the model came from, which `export` tries first."""
    vocabulary: Count | None = None
    """Rows in the table of token vectors. By default, the tokenizer's size."""
    size: LargeCount | Literal["auto"] | None = None
    """A count of parameters such as `30M`, or `auto`. It chooses the shape, batch, rates and length
    that are not given. See [Sizing](sizing.md)."""
    layers: Layers = 4
    """Blocks in each stack."""
    decoder_layers: Layers | None = None
    """Blocks in the decoder of an encoder-decoder, where that differs."""
    width: Count = 256
    """The size of each token's vector."""
    heads: Count = 4
    """Attention heads in each block."""
    kv_heads: Count | None = None
    """Key/value heads, each shared by a group of heads. By default, one for each head."""
    head_size: Count | None = None
    """By default, width / heads."""
    feed_forward: Count | None = None
    """The inner width of the feed-forward layer, or of each expert. By default, 4 times the
    width."""
    experts: Annotated[int, pydantic.Field(ge=0, le=4096)] = 0
    """Makes each feed-forward layer a [mixture](experts.md) of this many."""
    active_experts: Count = 2
    """The experts that each token passes through."""
    normalise_gates: bool | None = None
    """The weights of a token's experts are scaled to sum to 1. By default, if it has several."""
    balancing: NonNegative = 0.01
    """The factor on the loss that keeps the experts' loads even."""
    context: Count = 256
    """The most tokens in a sequence."""
    max_context: Count | None = None
    """`context` grows up to this, to hold the longest pair or conversation that is trained on.
    Giving `context` alone turns that off."""
    train_length: Count | None = None
    """Documents are cut into rows of this many tokens for the loss. By default, of `context`."""

    recurrent: CellKind | None = None
    """Makes a translator of recurrent cells, in place of a Transformer."""
    alignment: Literal["none", "bahdanau", "dot", "general", "concat"] = "bahdanau"
    """A recurrent model's attention. The last three are Luong's."""

    attention: str = "full"
    """Self-attention: full, window, longformer, linear, compressed, or the name of a registered
    function or mixer. Several, as in `window,full`, take turns from layer to layer."""
    window: Count = 128
    """In a window, a token reads those that are fewer than this many positions away."""
    global_tokens: Annotated[int, pydantic.Field(ge=1, le=1024)] = 1
    """In longformer, the first tokens of each text, which read all others and are read by all."""
    compression: Annotated[int, pydantic.Field(ge=2, le=64)] = 4
    """In compressed attention, the tokens that share one key and value."""

    positions: Positions = "rotary"
    """The position encoding. `relative` is T5's buckets."""
    sinusoids: Sinusoids = "pairs"
    """The layout of sinusoidal positions: the original's, Marian's `halves`, or M2M-100's."""
    rotary_base: Positive = 10_000.0
    """The longest wavelength of rotary positions, over 2π."""
    window_rotary_base: Positive | None = None
    """Another base for the layers whose attention is `window`. Their rotation is never slowed."""
    rotary_factor: Positive = 1.0
    """Slows the rotation, for a context this many times as long."""
    rotary_band: tuple[Positive, Positive] | None = None
    """Slows only wavelengths above this band, and blends those within it, as Llama 3 does."""
    yarn_context: Count | None = None
    """Slows the rotation by YaRN, for a model that was first trained on this many positions."""
    yarn_turns: tuple[Positive, Positive] = (32.0, 1.0)
    """YaRN keeps the rates that make over the first number of turns in `yarn_context`, and slows
    those that make under the second."""
    yarn_gain: Positive | None = None
    """YaRN's factor on queries and keys. By default, 1 + 0.1 ln(rotary_factor)."""
    rotary_rates: tuple[float, ...] | None = None
    """RoPE's frequencies, where a checkpoint stores them. They replace those from the base."""
    relative_buckets: Annotated[int, pydantic.Field(ge=4)] = 32
    """The distances that relative positions tell apart."""
    relative_reach: Count = 128
    """The distance from which on relative positions are all the same."""
    token_types: Whole = 0
    """Learned vectors that tell the texts of a pair apart."""
    embedding_norm: bool = False
    """A norm on the token vectors, after their positions are added."""
    norm: str = "rms"
    """`layer` for LayerNorm, `rms` for RMSNorm, `none`, or the name of a registered module."""
    norm_bias: bool = True
    """LayerNorm has a bias."""
    norm_place: Literal["pre", "post", "both"] = "pre"
    """Whether the norm comes before each part of a block, or after its residual sum. With `both`,
    one comes before each part and another on its output, as in Gemma."""
    first_norm: bool = True
    """The first block's attention has a norm. ModernBERT leaves that to `embedding_norm`."""
    norm_epsilon: Positive = 1e-5
    """Added to the variance in a norm."""
    residual: bool = True
    """Each part of a block has a residual connection."""
    residual_multiplier: Positive = 1.0
    """Multiplies the output of each part of a block, before its residual sum, as in Granite."""
    qk_norm: bool = False
    """RMSNorm on each head's queries and keys, which keeps high learning rates stable."""
    qk_norm_epsilon: Positive = 1e-5
    """Added to the variance in that norm."""
    scale_scores: bool = True
    """Attention scores are divided by the root of the head size."""
    score_scale: Positive | None = None
    """Multiplies attention scores in place of that division."""
    score_cap: Positive | None = None
    """Attention scores become cap tanh(scores / cap). The fused kernels do not support it."""
    feed_forward_layer: str | None = None
    """The name of a registered module that takes the place of the feed-forward layer."""
    activation: Activation = "gelu"
    """The activation of the feed-forward layer."""
    gated: bool = False
    """The activation multiplies a second projection. With `silu`, that is SwiGLU."""
    attention_bias: bool = False
    """Attention's projections have biases."""
    key_bias: bool = True
    """With `attention_bias`, the keys have one too. Whisper's have none."""
    attention_output_bias: bool = True
    """With `attention_bias`, the output projection has one too. Qwen2's has none."""
    feed_forward_bias: bool = False
    """The feed-forward layer's projections have biases."""
    tie_embeddings: bool = True
    """The output layer is the table of token vectors."""
    scale_embeddings: bool = True
    """Token vectors are multiplied by the root of the width."""
    embedding_multiplier: Positive = 1.0
    """A further factor on token vectors."""
    scale_logits: bool = False
    """Logits are divided by the root of the width."""
    logit_divisor: Positive = 1.0
    """A further divisor of the logits."""
    logit_cap: Positive | None = None
    """Logits become cap tanh(logits / cap), so that none is larger than this."""
    embedding_skip: bool = False
    """Each block starts from a learned mix of its input and the first block's input."""
    value_embeddings: Whole = 0
    """Further tables of token vectors, which self-attention adds to its values with a learned
    weight for each head. The blocks take turns with the tables."""
    output_bias: bool = False
    """The logits have a bias."""
    backbone: Literal["encoder", "decoder", "encoder-decoder"] = "encoder"
    """The stacks under a text classifier. One with a decoder reads each text's last token."""
    pooler: Literal["tanh", "relu", "normed"] = "tanh"
    """The activation of a classifier's hidden layer. `normed` is ModernBERT's: `activation` and a
    norm, which the heads for tags and spans then have too."""
    pooler_bias: bool = True
    """The hidden layer of an encoder's head has a bias."""
    classifier_pooling: Literal["first", "mean"] = "first"
    """Whether an encoder's classifier reads a text's first vector, or the mean of them all."""
    pooling: Literal["mean", "first"] = "mean"
    """How the vectors of a text or a picture become one."""
    unit_embeddings: bool = False
    """Sentence embeddings are scaled to length 1."""
    zero_outputs: bool = False
    """The last matrix of each residual branch, and an untied output layer, start at zero."""

    image_size: Annotated[int, pydantic.Field(ge=1, le=4096)] = 224
    """The side of a picture, or for a detector, its shorter side."""
    patch_size: Count = 16
    """The side of a picture's patch, or the steps in a series' patch."""
    stages: tuple[Layers, ...] | None = None
    """The blocks in each stage, which makes a Swin of a ViT. `window` is then a window's side."""
    resnet: tuple[Layers, Layers, Layers, Layers] = (3, 4, 6, 3)
    """The blocks in each stage of a detector's ResNet."""
    resnet_width: Count = 64
    """The channels of a ResNet's first convolution."""
    queries: Count = 100
    """The most objects that a detector finds in a picture."""
    mel_bins: Count = 80
    """The frequencies in a speech encoder's spectrogram."""
    sound_tokens: Count = 1500
    """The length of a speech encoder's input, at 50 tokens a second."""
    blanked_token: Whole | None = None
    """As in ESM-2, this token's vector is zero, and the others are scaled to make up for it."""
    contact_head: bool = False
    """Adds ESM-2's layer that predicts residue contacts from the attention weights."""
    horizon: Count = 96
    """The steps that a forecast looks ahead, from the last `context` steps."""

    dropout: Rate = 0.0
    """The dropout rate on the embeddings and on each residual branch. 0 turns all dropout off."""
    r_drop: NonNegative = 0.0
    """Above 0, reads each batch twice under dropout, and adds this multiple of the divergence
    between the two predictions to the loss (R-Drop). It pays on small corpora."""
    attention_dropout: Rate = 0.0
    """The dropout rate on attention weights. The fused kernels do not support it."""

    @property
    def row_length(self) -> int:
        return min(self.train_length or self.context, self.context)

    @property
    def num_kv_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def num_decoder_layers(self) -> int:
        return self.decoder_layers or self.layers

    @property
    def head_dim(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def feed_forward_width(self) -> int:
        return self.feed_forward or 4 * self.width

    @property
    def normalises_gates(self) -> bool:
        """A lone gate that is scaled to 1 would give the router no gradient."""
        return self.active_experts > 1 if self.normalise_gates is None else self.normalise_gates

    @property
    def widest(self) -> int:
        """The width of the last stage, which differs from `width` only in a Swin."""
        return int(self.width * 2 ** (len(self.stages or (1,)) - 1))

    def resolved(self) -> dict[str, Any]:
        """Every setting, with the sizes that default to others filled in."""
        layers = max(self.layers, self.num_decoder_layers)
        return dict(self) | {
            "attention": shortest_turns(self.attention_names(layers)),
            "kv_heads": self.num_kv_heads,
            "head_size": self.head_dim,
            "feed_forward": self.feed_forward_width,
            "decoder_layers": self.num_decoder_layers,
            "normalise_gates": self.normalises_gates,
        }

    def attention_names(self, layers: int) -> list[str]:
        """The kind of self-attention in each layer of a stack."""
        names = self.attention.split(",")
        return [names[layer % len(names)] for layer in range(layers)]

    def mechanisms(self, layers: int) -> list[Mechanism]:
        """The self-attention of each layer of a stack. A registered mixer counts as full."""
        available = {
            "full": FULL,
            "window": Window(self.window),
            "longformer": Window(self.window, self.global_tokens),
            "linear": LinearAttention(),
            "compressed": Compressed(self.compression),
            **REGISTERED,
            **dict.fromkeys(own_parts.MIXERS, FULL),
        }
        return [available[name] for name in self.attention_names(layers)]

    @pydantic.field_validator("stages", "resnet", mode="before")
    @classmethod
    def _counts(cls, value: object) -> object:
        return str(value).split(",") if isinstance(value, str | int) else value

    @pydantic.field_validator("attention", mode="before")
    @classmethod
    def _listed(cls, value: object) -> str:
        names = value if isinstance(value, list | tuple) else str(value).split(",")
        return ",".join(str(name).strip() for name in names)

    @pydantic.model_validator(mode="after")
    def _attention_is_possible(self) -> Self:
        names, available = self.attention.split(","), [*BUILT_IN, *REGISTERED, *own_parts.MIXERS]
        if len(names) > max(self.layers, self.decoder_layers or 0):
            raise UserError(f"model.attention={self.attention} names more than model.layers has.")
        for name in names:
            own_parts.check_registered(
                "attention", name, available, "register_attention or register_mixer"
            )
            touches_scores = self.positions in ("alibi", "relative") or (
                self.score_cap or (self.dropout and self.attention_dropout)
            )
            if touches_scores and (name == "linear" or name not in BUILT_IN):
                raise UserError(
                    f"model.attention={name} has no scores that a bias, a cap or dropout could "
                    "reach. Choose other model.positions, leave model.score_cap out, and set "
                    "model.attention_dropout=0."
                )
        if self.stages and own_parts.MIXERS.keys() & names:
            raise UserError(
                f"A Swin mixes within its windows. Leave model.attention={self.attention} out."
            )
        if self.value_embeddings and set(names) <= own_parts.MIXERS.keys():
            raise UserError(
                f"model.attention={self.attention} has no values. Leave model.value_embeddings out."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _parts_are_registered(self) -> Self:
        norms = [*own_parts.BUILT_IN_NORMS, *own_parts.NORMS]
        own_parts.check_registered("norm", self.norm, norms, "register_norm")
        if name := self.feed_forward_layer:
            layers = own_parts.FEED_FORWARDS
            own_parts.check_registered("feed_forward_layer", name, layers, "register_feed_forward")
        return self

    @pydantic.model_validator(mode="after")
    def _experts_are_possible(self) -> Self:
        if self.experts and self.active_experts > self.experts:
            raise UserError(
                f"model.active_experts={self.active_experts} is more than "
                f"model.experts={self.experts}. Lower it."
            )
        if self.experts and self.feed_forward_layer:
            raise UserError(
                "model.experts and model.feed_forward_layer both take the place of the "
                "feed-forward layer. Choose one."
            )
        return self

    @pydantic.model_validator(mode="after")
    def _possible(self) -> Self:
        if self.recurrent:
            if self.width % 2 or self.lora_rank or self.attention != "full":
                raise UserError(
                    "model.recurrent needs an even model.width, and has no model.lora_rank or "
                    "model.attention. Its attention is model.alignment."
                )
            return self
        if self.zero_outputs and not self.residual:
            raise UserError(
                "With model.residual=false nothing would pass. Set model.zero_outputs=false."
            )
        check_heads(self.width, self.heads, self.num_kv_heads, self.head_size)
        if "rotary" in self.positions and self.head_dim % 2:
            raise UserError(
                f"Rotary positions need an even head size, and model.width={self.width} with "
                f"model.heads={self.heads} gives {self.head_dim}. Change one, or set "
                "model.head_size."
            )
        if self.rotary_rates and 2 * len(self.rotary_rates) != self.head_dim:
            raise UserError("model.rotary_rates needs one rate for each two features of a head.")
        if self.yarn_context and (self.rotary_band or self.rotary_rates):
            raise UserError(
                "model.yarn_context sets the rotary rates, and so do model.rotary_band and "
                "model.rotary_rates. Choose one."
            )
        if self.value_embeddings > min(self.layers, self.num_decoder_layers):
            raise UserError(
                f"model.value_embeddings={self.value_embeddings} is more tables than a stack has "
                "blocks to read them. Lower it."
            )
        if self.relative_reach <= self.relative_buckets // 2:
            raise UserError("model.relative_reach must be over half of model.relative_buckets.")
        return self
