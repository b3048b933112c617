"""Convolutions, for the stems of pictures and sound."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.linear import project, uniform, weight
from transformer_jax.layers.parameters import Role
from transformer_jax.utils.flax import nnx


class Convolution(nnx.Module):
    """A 1-D or 2-D convolution. If the stride equals the size, it embeds unpadded patches."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: tuple[int, ...],
        stride: int = 1,
        *,
        rngs: nnx.Rngs,
        bias: bool = True,
        compute: Compute = DEFAULT,
    ) -> None:
        shape = *size, inputs, outputs
        initial = uniform(rngs, shape, math.prod(shape[:-1]) ** -0.5)
        self.kernel = weight(initial, (None,) * len(shape), Role.MATRIX)
        self.bias = weight(jnp.zeros(outputs), (None,)) if bias else None
        self.stride, self.compute = stride, compute

    def __call__(
        self, x: Float[Array, "batch *spatial inputs"]
    ) -> Float[Array, "batch *strided outputs"]:
        kernel, size = self.kernel[...], self.kernel.shape[:-2]
        if size == (self.stride, self.stride):  # Patches need only a matrix product.
            patches = squares(x, self.stride).reshape(
                len(x), *(n // self.stride for n in x.shape[1:3]), -1
            )
            matrix = kernel.reshape(-1, kernel.shape[-1])
            y = project(patches, matrix.T, self.compute)
            y = y.reshape(*patches.shape[:-1], -1)
        else:
            dtype = self.compute.activation_dtype
            y = jax.lax.conv_general_dilated(
                x.astype(dtype),
                kernel.astype(dtype),
                (self.stride,) * len(size),
                [(n // 2, n // 2) for n in size],
                dimension_numbers=("NHWC", "HWIO", "NHWC") if size[1:] else ("NWC", "WIO", "NWC"),
                precision="highest" if dtype == jnp.float32 else None,
            ).astype(jnp.float32)
        return y if self.bias is None else y + self.bias[...]


def squares(
    x: Float[Array, "batch height width features"], side: int
) -> Float[Array, "batch rows columns side side features"]:
    """Cuts a picture into squares that do not overlap."""
    batch, height, width, features = x.shape
    return x.reshape(batch, height // side, side, width // side, side, features).swapaxes(2, 3)
