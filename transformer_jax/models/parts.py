"""Blocks and stacks from keyword arguments alone. Any setting of `ModelConfig` may be given."""

from typing import Any

from transformer_jax._flax import nnx
from transformer_jax.hardware import DEFAULT
from transformer_jax.layers.attention import Vectors
from transformer_jax.layers.block import Block
from transformer_jax.layers.masks import Mask, causal_mask
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.stack import Stack, block_parts


class EncoderBlock(Block):
    """Self-attention and a feed-forward layer."""

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs, **settings: Any) -> None:
        config = ModelConfig(width=width, heads=heads, positions="none", **settings)
        super().__init__(**block_parts(config, False, DEFAULT, rngs))


class DecoderBlock(Block):
    """Causal self-attention, cross-attention and a feed-forward layer."""

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs, **settings: Any) -> None:
        config = ModelConfig(width=width, heads=heads, positions="none", **settings)
        super().__init__(**block_parts(config, True, DEFAULT, rngs))

    def __call__(
        self,
        x: Vectors,
        encoded: Vectors | None = None,
        *,
        mask: Mask | None = None,
        **options: Any,
    ) -> Vectors:
        mask = causal_mask() if mask is None else Mask(True, mask.query_segments, mask.key_segments)
        return super().__call__(x, encoded, mask=mask, **options)


class Encoder(Stack):
    """A stack of blocks. Any setting of `ModelConfig` may be given."""

    def __init__(
        self, layers: int, width: int, heads: int, *, rngs: nnx.Rngs, **settings: Any
    ) -> None:
        config = ModelConfig(layers=layers, width=width, heads=heads, **settings)
        super().__init__(config, rngs=rngs)


class Decoder(Stack):
    """A causal stack. With `cross=False` it needs no encoder."""

    def __init__(
        self,
        layers: int,
        width: int,
        heads: int,
        *,
        rngs: nnx.Rngs,
        cross: bool = True,
        **settings: Any,
    ) -> None:
        config = ModelConfig(layers=layers, width=width, heads=heads, **settings)
        super().__init__(config, causal=True, cross=cross, rngs=rngs)
