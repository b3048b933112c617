"""The Vision Transformer (Dosovitskiy et al., 2021): a picture's patches are its tokens."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.layers.convolution import Convolution
from transformer_jax.layers.dropout import Key, dropout, split
from transformer_jax.layers.linear import weight
from transformer_jax.layers.parameters import Role
from transformer_jax.layers.positions import grid_positions
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.encoder import LabelHead
from transformer_jax.models.settings import UsedSettings, stack_settings, uses
from transformer_jax.models.stack import Stack
from transformer_jax.utils.flax import nnx

Pixels = Float[Array, "batch height width 3"]


class PatchStem(nnx.Module):
    """A vector for each patch, with a learned position. A class token may go first."""

    def __init__(self, config: ModelConfig, compute: Compute, rngs: nnx.Rngs) -> None:
        size, width, side = config.patch_size, config.width, config.image_size // config.patch_size
        self.patches = Convolution(3, width, (size, size), size, compute=compute, rngs=rngs)
        first = config.pooling == "first"
        self.class_token = weight(jnp.zeros(width), (None,)) if first else None
        # Starting from sinusoids tells the model from the first step which patches are neighbours.
        rows, columns = jnp.indices((side, side))
        table = grid_positions(rows, columns, width).reshape(-1, width)
        self.places = weight(
            jnp.pad(table, ((int(first), 0), (0, 0))), (None, "embed"), Role.MATRIX
        )

    def __call__(self, pixels: Pixels) -> Vectors:
        x = self.patches(pixels)
        x = x.reshape(len(x), -1, x.shape[-1])
        if self.class_token is not None:
            x = jnp.concatenate(
                [jnp.broadcast_to(self.class_token[...], x[:, :1].shape), x], axis=1
            )
        return x + self.places[...]


class VisionTransformer(nnx.Module):
    """Classifies a picture from its patches.

    Example:
        patches, pixels = shape.replace(image_size=32, patch_size=8), jnp.zeros((2, 32, 32, 3))
        logits = tj.VisionTransformer(patches, 10, rngs=rngs)(pixels)  # [2, 10]
    """

    def __init__(
        self, config: ModelConfig, classes: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        self.encoder_stem = PatchStem(config, compute, rngs)
        self.encoder = Stack(config, compute=compute, rngs=rngs)
        self.head = nnx.Dict(classes=LabelHead(config, classes, False, compute, rngs))
        self.config = config

    def __call__(self, pixels: Pixels, *, dropout_key: Key = None) -> Float[Array, "batch classes"]:
        keys = split(dropout_key, 3)
        x = dropout(self.encoder_stem(pixels), self.config.dropout, keys[0])
        x = self.encoder(x, dropout_key=keys[1])
        return self.head.classes(x[:, 0] if self.config.pooling == "first" else x.mean(1), keys[2])

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        return stack_settings(config) | uses("image_size patch_size pooling stages")

    @staticmethod
    def work(config: ModelConfig) -> Work:
        patches = (config.image_size // config.patch_size) ** 2
        stem = 18 * config.image_size**2 * config.width
        return Work(config, 0, (Pass(config.layers, patches + (config.pooling == "first")),), stem)
