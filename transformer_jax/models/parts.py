"""Blocks and stacks from keyword arguments alone. They accept the settings of `ModelConfig`."""

import dataclasses
from typing import Any

from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.layers.attention.masks import Mask, causal_mask
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.block import Block
from transformer_jax.layers.positions import LearnedPositions, sinusoids_of_rows
from transformer_jax.models.block_parts import block_parts
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.stack import SegmentIds, Stack, positions_of
from transformer_jax.utils.flax import nnx


class EncoderBlock(Block):
    """Self-attention and a feed-forward layer.

    Example:
        y = tj.EncoderBlock(32, heads=4, rngs=rngs)(x)  # [2, 5, 32]
    """

    def __init__(self, width: int, heads: int, *, rngs: nnx.Rngs, **settings: Any) -> None:
        config = ModelConfig(width=width, heads=heads, positions="none", **settings)
        super().__init__(**block_parts(config, False, DEFAULT, rngs))


class DecoderBlock(Block):
    """Causal self-attention, cross-attention and a feed-forward layer.

    Example:
        y = tj.DecoderBlock(32, heads=4, rngs=rngs)(x, encoded)  # [2, 5, 32]
    """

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
        """As a `Block`, but any mask is made causal.

        Args:
            options: `cross_mask` and `dropout_key`.
        """
        mask = causal_mask() if mask is None else dataclasses.replace(mask, causal=True)
        return super().__call__(x, encoded, mask=mask, **options)


class _StackWithPositions(Stack):
    """Adds sinusoidal or learned positions to its input, as a whole model's stem does."""

    def __init__(self, config: ModelConfig, *, rngs: nnx.Rngs, **options: Any) -> None:
        super().__init__(config, rngs=rngs, **options)
        learned = config.positions == "learned"
        self.positions = (
            LearnedPositions(config.context, config.width, rngs=rngs) if learned else None
        )

    def __call__(
        self, x: Vectors, segments: SegmentIds = None, *args: Any, **options: Any
    ) -> Vectors:
        positions = positions_of(x, segments)
        if self.positions is not None:
            x = x + self.positions(positions)
        if "sinusoidal" in self.config.positions:
            x = x + sinusoids_of_rows(positions, self.config.width, self.config.sinusoids)
        return super().__call__(x, segments, *args, **options)


class Encoder(_StackWithPositions):
    """A stack of blocks, which adds its positions. It is called on vectors and their segment ids.

    Example:
        encoded = tj.Encoder(layers=1, width=32, heads=4, rngs=rngs)(x)  # [2, 5, 32]
    """

    def __init__(
        self, layers: int, width: int, heads: int, *, rngs: nnx.Rngs, **settings: Any
    ) -> None:
        config = ModelConfig(layers=layers, width=width, heads=heads, **settings)
        super().__init__(config, rngs=rngs)


class Decoder(_StackWithPositions):
    """A causal stack. It is called like `Encoder`, and also with `encoded` and `encoded_segments`.

    Args:
        cross: Whether it attends to an encoder's output.

    Example:
        y = tj.Decoder(layers=1, width=32, heads=4, rngs=rngs)(x, encoded=encoded)  # [2, 5, 32]
    """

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
