"""The ResNet of bottleneck blocks (He et al., 2016), as the stem of a detector."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer_jax.hardware.compute import Compute
from transformer_jax.layers.convolution import Convolution
from transformer_jax.layers.linear import weight
from transformer_jax.utils.flax import nnx

Grid = Float[Array, "batch height width channels"]
Inside = Bool[Array, "batch height width 1"]
"""False where a picture was padded."""
STRIDE = 32


class FrozenBatchNorm(nnx.Module):
    """A batch norm with fixed statistics, since a detector's batches are too small to give any."""

    def __init__(self, channels: int) -> None:
        self.scale, self.variance = (weight(jnp.ones(channels), (None,)) for _ in range(2))
        self.bias, self.mean = (weight(jnp.zeros(channels), (None,)) for _ in range(2))

    def __call__(self, x: Grid) -> Grid:
        scale = self.scale[...] * jax.lax.rsqrt(self.variance[...] + 1e-5)
        shift = self.bias[...] - self.mean[...] * scale
        return x * jax.lax.stop_gradient(scale) + jax.lax.stop_gradient(shift)


class NormedConvolution(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        compute: Compute,
        rngs: nnx.Rngs,
    ) -> None:
        options: dict[str, Any] = {"bias": False, "compute": compute, "rngs": rngs}
        self.filter = Convolution(inputs, outputs, (size, size), stride, **options)
        self.norm = FrozenBatchNorm(outputs)

    def __call__(self, x: Grid) -> Grid:
        return self.norm(self.filter(x))


class Bottleneck(nnx.Module):
    def __init__(
        self, inputs: int, inner: int, stride: int, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        layer = functools.partial(NormedConvolution, compute=compute, rngs=rngs)
        self.narrow, self.look = layer(inputs, inner, 1), layer(inner, inner, 3, stride)
        self.widen = layer(inner, 4 * inner, 1)
        self.shortcut = layer(inputs, 4 * inner, 1) if inputs != 4 * inner else None
        self.stride = stride

    def __call__(self, x: Grid, inside: Inside) -> tuple[Grid, Inside]:
        y = self.widen(jax.nn.relu(self.look(jax.nn.relu(self.narrow(x)) * inside)))
        x, inside = (part[:, :: self.stride, :: self.stride] for part in (x, inside))
        return jax.nn.relu(y + (x if self.shortcut is None else self.shortcut(x))), inside


class ResNet(nnx.Module):
    """Padding is zeroed before each filter that could see it, so it never changes a result."""

    def __init__(
        self, depths: tuple[int, ...], width: int, compute: Compute, rngs: nnx.Rngs
    ) -> None:
        self.first = NormedConvolution(3, width, 7, 2, compute=compute, rngs=rngs)
        self.stages: nnx.List = nnx.List()
        self.channels = width
        for stage, depth in enumerate(depths):
            self.stages.append(nnx.List())
            for layer in range(depth):
                inner, stride = width * 2**stage, 2 if stage and not layer else 1
                self.stages[stage].append(Bottleneck(self.channels, inner, stride, compute, rngs))
                self.channels = 4 * inner

    def __call__(self, pixels: Grid, inside: Inside) -> tuple[Grid, Inside]:
        x = jax.nn.relu(self.first(pixels * inside)) * inside[:, ::2, ::2]
        around = (0, 0), (1, 1), (1, 1), (0, 0)
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), around)
        inside = inside[:, ::4, ::4]
        for stage in self.stages:
            for block in stage:
                x, inside = block(x, inside)
        return x, inside


def flops_a_pixel(depths: tuple[int, ...], width: int) -> int:
    """Training FLOPs. A block has 17 inner² weights, and costs the same in every stage."""
    return 6 * (147 * width // 4 + 17 * width**2 * sum(depths) // 16)
