"""DETR (Carion et al., 2020): learned queries read a picture, and each may name one object."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.convolution import Convolution
from transformer_jax.layers.dropout import Key, split
from transformer_jax.layers.embedding import Embedding
from transformer_jax.layers.linear import Linear
from transformer_jax.layers.parameters import Role
from transformer_jax.layers.positions import grid_positions
from transformer_jax.models.block_parts import make_norm
from transformer_jax.models.config import ModelConfig
from transformer_jax.models.cost import Pass, Work
from transformer_jax.models.encoder import LabelHead
from transformer_jax.models.resnet import STRIDE, ResNet, flops_a_pixel
from transformer_jax.models.settings import UsedSettings, stack_settings, uses
from transformer_jax.models.stack import Stack
from transformer_jax.models.vit import Pixels
from transformer_jax.utils.flax import nnx


class Detections(NamedTuple):
    logits: Float[Array, "*batch queries classes+1"]
    """The last class is "no object"."""
    boxes: Float[Array, "*batch queries 4"]
    """The centre's x and y, the width and the height, as shares of the picture."""


class BoxHead(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            [Linear(width, n, role=Role.MATRIX, rngs=rngs) for n in (width, width, 4)]
        )

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch 4"]:
        first, second, last = self.layers
        return jax.nn.sigmoid(last(jax.nn.relu(second(jax.nn.relu(first(x))))))


class Detr(nnx.Module):
    """A ResNet, an encoder, and a decoder whose queries each find an object or none.

    Example:
        small = shape.replace(resnet=(1, 1, 1, 1), resnet_width=2, queries=4)
        logits, boxes = tj.Detr(small, 10, rngs=rngs)(pixels)  # [2, 4, 11] and [2, 4, 4]
    """

    def __init__(
        self, config: ModelConfig, classes: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        width = config.width
        self.backbone = ResNet(config.resnet, config.resnet_width, compute, rngs)
        self.projection = Convolution(
            self.backbone.channels, width, (1, 1), compute=compute, rngs=rngs
        )
        self.encoder = Stack(config, compute=compute, rngs=rngs)
        self.queries = Embedding(config.queries, width, role=Role.MATRIX, rngs=rngs)
        self.decoder = Stack(config, cross=True, compute=compute, rngs=rngs)
        self.norm = make_norm(config, rngs)
        self.head = nnx.Dict(
            objects=LabelHead(config, classes + 1, False, compute, rngs),
            boxes=BoxHead(width, rngs),
        )
        self.config = config

    def __call__(
        self, pixels: Pixels, sizes: Int[Array, "batch 2"] | None = None, *, dropout_key: Key = None
    ) -> Detections:
        """Returns each query's `logits`, of which the last is "no object", and its box.

        A box is its centre's x and y, its width and its height, as shares of the picture.

        Args:
            sizes: Each picture's height and width, if it is padded below and to the right.
        """
        keys, batch, width = split(dropout_key, 2), len(pixels), self.config.width
        sizes = jnp.tile(jnp.array(pixels.shape[1:3]), (batch, 1)) if sizes is None else sizes
        inside = jnp.all(jnp.stack(jnp.indices(pixels.shape[1:3]), -1) < sizes[:, None, None], -1)
        features, inside = self.backbone(pixels, inside[..., None])
        real = inside[..., 0].astype(jnp.int32)
        rows, columns = (
            2 * jnp.pi * real.cumsum(a) / (real.sum(a, keepdims=True) + 1e-6) for a in (1, 2)
        )
        grid = grid_positions(rows, columns, width).reshape(batch, -1, width)
        real = real.reshape(batch, -1)
        x = self.projection(features).reshape(grid.shape)
        encoded = self.encoder(x, real, position_vectors=grid, dropout_key=keys[0])

        queries = self.queries.table[...][None]
        empty = jnp.zeros((batch, *queries.shape[1:]))
        options = {"position_vectors": queries, "encoded_position_vectors": grid}
        x = self.norm(self.decoder(empty, None, encoded, real, dropout_key=keys[1], **options))
        return Detections(self.head.objects(x, None), self.head.boxes(x))

    @staticmethod
    def settings(config: ModelConfig) -> UsedSettings:
        detector = uses("decoder_layers queries resnet resnet_width", options="image_size")
        return stack_settings(config) | detector

    @staticmethod
    def work(config: ModelConfig, outputs: int, pixels: int) -> Work:
        """`pixels` is a picture's height times its width, and `outputs` counts "no object" too."""
        cells = pixels // STRIDE**2
        passes = Pass(config.layers, cells), Pass(config.num_decoder_layers, config.queries, cells)
        stem = pixels * flops_a_pixel(config.resnet, config.resnet_width)
        return Work(config, outputs, passes, stem)
