"""The settings that make one block into any transformer."""

from typing import Annotated, Literal, Self

import pydantic

from transformer_jax.errors import UserError
from transformer_jax.layers.attention import check_heads
from transformer_jax.layers.feed_forward import Activation
from transformer_jax.settings import Count, Positive, Rate, Settings, Whole

Positions = Literal["none", "sinusoidal", "learned", "relative", "rotary", "rotary+sinusoidal"]
Layers = Annotated[int, pydantic.Field(ge=1, le=1000)]


class ModelConfig(Settings):
    pretrained: str | None = None
    """A run folder, a Hugging Face folder or a hub name to start from. It decides the shape."""
    lora_rank: Whole = 0
    """Above 0, trains only low-rank updates of the blocks' matrices, and an encoder's head."""
    family: str | None = None
    """The published family that the model came from, which `export` tries first."""
    vocabulary: Count | None = None
    """Rows in the table of token vectors. By default, the tokenizer's size."""
    layers: Layers = 4
    """Blocks in each stack."""
    decoder_layers: Layers | None = None
    """Blocks in the decoder of an encoder-decoder, where that differs."""
    width: Count = 256
    heads: Count = 4
    kv_heads: Count | None = None
    """Key/value heads, each shared by a group of heads. By default, one for each head."""
    head_size: Count | None = None
    """By default, width / heads."""
    feed_forward: Count | None = None
    """The inner width of the feed-forward layer. By default, 4 times the width."""
    context: Count = 256
    """The most tokens in a sequence."""

    positions: Positions = "rotary"
    rotary_base: Positive = 10_000.0
    rotary_factor: Positive = 1.0
    """Slows the rotation, for a context this many times as long."""
    rotary_band: tuple[Positive, Positive] | None = None
    """Slows only wavelengths above this band, and blends those within it, as Llama 3 does."""
    relative_buckets: Annotated[int, pydantic.Field(ge=4)] = 32
    relative_reach: Count = 128
    token_types: Whole = 0
    """Learned vectors that tell the texts of a pair apart."""
    embedding_norm: bool = False
    norm: Literal["layer", "rms"] = "rms"
    norm_place: Literal["pre", "post"] = "pre"
    norm_epsilon: Positive = 1e-5
    qk_norm: bool = False
    """RMSNorm on each head's queries and keys, which keeps high learning rates stable."""
    scale_scores: bool = True
    """Attention scores are divided by the root of the head size."""
    activation: Activation = "gelu"
    gated: bool = False
    attention_bias: bool = False
    feed_forward_bias: bool = False
    tie_embeddings: bool = True
    """The output layer is the table of token vectors."""
    scale_embeddings: bool = True
    """Token vectors are multiplied by the root of the width."""
    scale_logits: bool = False
    """Logits are divided by the root of the width."""
    output_bias: bool = False
    pooler: Literal["tanh", "relu"] = "tanh"
    """The activation of a classifier's hidden layer."""
    pooling: Literal["mean", "first"] = "mean"
    """How a text's vectors become one embedding."""
    unit_embeddings: bool = False
    """Sentence embeddings are scaled to length 1."""
    zero_outputs: bool = False
    """The last matrix of each residual branch, and an untied output layer, start at zero."""

    dropout: Rate = 0.0
    """On the embeddings and on each residual branch. 0 turns all dropout off."""
    attention_dropout: Rate = 0.0
    """On attention weights. The fused kernels cannot do it."""

    @property
    def groups(self) -> int:
        return self.kv_heads or self.heads

    @property
    def depth(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def hidden(self) -> int:
        return self.feed_forward or 4 * self.width

    @pydantic.model_validator(mode="after")
    def _possible(self) -> Self:
        check_heads(self.width, self.heads, self.groups, self.head_size)
        if "rotary" in self.positions and self.depth % 2:
            raise UserError(
                f"Rotary positions need an even head size, and model.width={self.width} with "
                f"model.heads={self.heads} gives {self.depth}. Change one, or set model.head_size."
            )
        if self.relative_reach <= self.relative_buckets // 2:
            raise UserError("model.relative_reach must be over half of model.relative_buckets.")
        return self
