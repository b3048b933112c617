"""Swin (Liu et al., 2021): attention within shifted windows, on ever fewer and wider patches."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers import auxiliary
from transformer_jax.layers.attention import probe
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.masks import segment_mask
from transformer_jax.layers.attention.multi_head import MultiHeadAttention, Vectors
from transformer_jax.layers.block import Block, BlockOutput
from transformer_jax.layers.convolution import Convolution, squares
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.linear import Linear, uniform, weight
from transformer_jax.layers.parameters import Role
from transformer_jax.models.block_parts import add_lora, block_parts, make_norm
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.encoder import LabelHead
from transformer_jax.models.settings import UsedSettings, block_settings, uses
from transformer_jax.models.vit import Pixels
from transformer_jax.utils.flax import nnx


class WindowMixer(nnx.Module):
    """Attention within each window of a grid of patches. The windows become rows of the batch."""

    def __init__(
        self,
        attention: MultiHeadAttention,
        config: ModelConfig,
        side: int,
        shift: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.attention = attention
        offsets = (2 * config.window - 1) ** 2
        self.table = weight(
            uniform(rngs, (offsets, config.heads), 0.02), (None, "heads"), Role.MATRIX
        )
        self.window, self.side, self.shift = config.window, side, shift

    def mix(self, x: Vectors, layout: Layout, past: Any, dropout_key: Key) -> tuple[Vectors, None]:
        batch, window, side, width = len(x), self.window, self.side, x.shape[-1]

        def windows(grid: Array) -> Array:
            shifted = jnp.roll(grid, (-self.shift, -self.shift), (1, 2))
            return squares(shifted, window).reshape(-1, window**2, grid.shape[-1])

        rows, columns = (
            at.ravel()[:, None] - at.ravel() + window - 1 for at in np.indices((window, window))
        )
        bias = self.table[...][rows * (2 * window - 1) + columns].transpose(2, 0, 1)[None]
        # The shift brings opposite edges into one window, where they must not see each other.
        wrapped = np.arange(side) < self.shift
        regions = jnp.broadcast_to(1 + wrapped[:, None] + 2 * wrapped, (batch, side, side))
        mask = segment_mask(windows(regions[..., None])[..., 0] if self.shift else None)
        inside = windows(x.reshape(batch, side, side, width))
        y = self.attention(inside, mask=mask, bias=bias, dropout_key=dropout_key)
        y = y.reshape(batch, side // window, side // window, window, window, width).swapaxes(2, 3)
        y = jnp.roll(y.reshape(batch, side, side, width), (self.shift, self.shift), (1, 2))
        return y.reshape(x.shape), None


class Stage(nnx.Module):
    """Blocks, of which every second shifts its windows. `merges` then joins each 2x2 patches."""

    def __init__(self, config: ModelConfig, merges: bool, compute: Compute, rngs: nnx.Rngs) -> None:
        self.side, width = config.image_size // config.patch_size, config.width
        shift = config.window // 2 if self.side > config.window else 0
        self.blocks: nnx.List = nnx.List()
        for layer in range(config.layers):
            parts = block_parts(config, False, compute, rngs)
            parts["mixer"] = WindowMixer(
                parts["mixer"], config, self.side, shift * (layer % 2), rngs
            )
            self.blocks.append(Block(**parts))
        add_lora(self.blocks, config.lora_rank, rngs)
        self.merge_norm = make_norm(config, rngs, 4 * width, 1e-5) if merges else None
        merge = Linear(
            4 * width, 2 * width, bias=False, role=Role.MATRIX, compute=compute, rngs=rngs
        )
        self.merge, self.remat = merge if merges else None, compute.remat is True

    def __call__(self, x: Vectors, dropout_key: Key) -> Vectors:
        def run(block: Block, x: Vectors, key: Key) -> BlockOutput:
            return block.run(x, Layout.of(None), dropout_key=key)

        run_block = jax.checkpoint(run) if self.remat and not probe.is_on() else run
        for block, key in zip(self.blocks, split(dropout_key, len(self.blocks)), strict=True):
            x, _, losses = run_block(block, x, key)
            auxiliary.report(losses)
        if self.merge is None or self.merge_norm is None:
            return x
        fours = squares(x.reshape(len(x), self.side, self.side, -1), 2).swapaxes(3, 4)
        return self.merge(self.merge_norm(fours.reshape(len(x), -1, 4 * x.shape[-1]))).astype(
            x.dtype
        )


class Swin(nnx.Module):
    """Classifies a picture in stages of shifted windows.

    Example:
        stages = patches.replace(patch_size=4, stages=(1, 1), window=4)
        logits = tj.Swin(stages, 10, rngs=rngs)(pixels)  # [2, 10]
    """

    def __init__(
        self, config: ModelConfig, classes: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        size, stages = config.patch_size, stage_configs(config)
        self.encoder_stem = nnx.Dict(
            patches=Convolution(3, config.width, (size, size), size, compute=compute, rngs=rngs),
            norm=make_norm(config, rngs, epsilon=1e-5),
        )
        self.encoder = nnx.List(
            [Stage(stage, stage is not stages[-1], compute, rngs) for stage in stages]
        )
        self.norm = make_norm(config, rngs, config.widest)
        self.head = nnx.Dict(classes=LabelHead(stages[-1], classes, False, compute, rngs))
        self.config = config

    def __call__(self, pixels: Pixels, *, dropout_key: Key = None) -> Float[Array, "batch classes"]:
        first, last, *keys = split(dropout_key, 2 + len(self.encoder))
        x = self.encoder_stem.norm(self.encoder_stem.patches(pixels))
        x = dropout(x.reshape(len(x), -1, x.shape[-1]), self.config.dropout, first)
        for stage, key in zip(self.encoder, keys, strict=True):
            x = stage(x, key)
        return self.head.classes(self.norm(x).mean(axis=1), last)

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        return block_settings(config) | uses("image_size patch_size stages window")

    @staticmethod
    def work(config: ModelConfig) -> Work:
        """The last stage's pass over one window. All other windows and stages count as the stem."""
        total = 0
        for stage in stage_configs(config):
            windows = (stage.image_size // stage.patch_size // stage.window) ** 2
            last = Work(stage, 0, (Pass(stage.layers, stage.window**2),))
            total += windows * last.flops()
        return dataclasses.replace(last, stem=total - last.flops())


def stage_configs(config: ModelConfig) -> list[ModelConfig]:
    """From stage to stage, the width, the heads and the side of a patch double."""
    sizes = {name: getattr(config, name) for name in ("width", "heads", "patch_size")}
    sizes |= {"feed_forward": config.feed_forward_width, "kv_heads": config.num_kv_heads}
    return [
        config.replace(
            stages=None,
            experts=0,
            layers=layers,
            **{name: n * 2**stage for name, n in sizes.items()},
        )
        for stage, layers in enumerate(config.stages or ())
    ]
