"""LayerNorm and RMSNorm, computed in float32."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.layers.linear import weight
from transformer_jax.utils.flax import nnx

Vectors = Float[Array, "*batch width"]


class RMSNorm(nnx.Module):
    """x / sqrt(mean(x²) + epsilon), times a learned scale.

    Example:
        y = tj.RMSNorm(32)(x)  # [2, 5, 32]
    """

    def __init__(self, width: int, epsilon: float = 1e-5, *, keep_dtype: bool = False) -> None:
        """The result is float32, or with `keep_dtype`, of the input's type."""
        self.scale = weight(jnp.ones(width), (None,))
        self.epsilon, self.keep_dtype = epsilon, keep_dtype

    def __call__(self, x: Vectors) -> Vectors:
        return self._normalise(x, None)

    def _normalise(self, x: Vectors, bias: Array | None) -> Vectors:
        """With a bias, the input is also centred."""
        if self.keep_dtype and jnp.dtype(x.dtype).itemsize == 2:
            return _narrow(self.epsilon, x, self.scale[...], bias)
        return _forward(self.epsilon, jnp.asarray(x, jnp.float32), self.scale[...], bias)[0]


class LayerNorm(RMSNorm):
    """RMSNorm of the centred input, plus a learned bias.

    Args:
        bias: Whether it has that bias.

    Example:
        y = tj.LayerNorm(32)(x)  # [2, 5, 32]
    """

    def __init__(
        self, width: int, epsilon: float = 1e-5, *, bias: bool = True, keep_dtype: bool = False
    ) -> None:
        super().__init__(width, epsilon, keep_dtype=keep_dtype)
        self.bias = weight(jnp.zeros(width), (None,)) if bias else None

    def __call__(self, x: Vectors) -> Vectors:
        return self._normalise(x, jnp.zeros(x.shape[-1]) if self.bias is None else self.bias[...])


class NoNorm(RMSNorm):
    """The identity, for `model.norm=none`."""

    def __init__(self, width: int, epsilon: float = 1e-5, *, keep_dtype: bool = False) -> None:
        self.epsilon, self.keep_dtype = epsilon, keep_dtype

    def __call__(self, x: Vectors) -> Vectors:
        return x if self.keep_dtype else x.astype(jnp.float32)


def _mean(x: Vectors) -> Float[Array, "*batch 1"]:
    return jnp.mean(x, axis=-1, keepdims=True)


def _forward(epsilon: float, x: Vectors, scale: Array, bias: Array | None) -> tuple[Vectors, Any]:
    wide = x.astype(jnp.float32)
    mean = None if bias is None else _mean(wide)
    centred = wide if mean is None else wide - mean
    if mean is None or x.dtype == jnp.float32:
        variance = _mean(centred * centred)
    else:  # One pass gives both means, and float32 has bits to spare for a 16-bit input.
        variance = jnp.maximum(_mean(wide * wide) - mean * mean, 0)
    factor = jax.lax.rsqrt(variance + epsilon)
    y = centred * factor * scale
    return (y if bias is None else y + bias).astype(x.dtype), (x, mean, factor, scale)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _narrow(epsilon: float, x: Vectors, scale: Array, bias: Array | None) -> Vectors:
    """A norm of 16-bit inputs. Its gradient saves only those, where autodiff saves float32."""
    return _forward(epsilon, x, scale, bias)[0]


def _backward(epsilon: float, saved: Any, grad: Vectors) -> tuple[Vectors, Array, Array | None]:
    """With n the normalised input and g = scale grad, dx = factor (g - mean(g) - n mean(g n))."""
    x, mean, factor, scale = saved
    x = jax.lax.optimization_barrier(x)  # Otherwise XLA keeps the forward pass's float32 values.
    wide, grad, rows = x.astype(jnp.float32), grad.astype(jnp.float32), range(x.ndim - 1)
    normalised, scaled = (wide if mean is None else wide - mean) * factor, grad * scale
    slope = scaled - normalised * _mean(scaled * normalised)
    slope = slope if mean is None else slope - _mean(scaled)
    bias_grad = None if mean is None else jnp.sum(grad, tuple(rows))
    return (factor * slope).astype(x.dtype), jnp.sum(grad * normalised, tuple(rows)), bias_grad


_narrow.defvjp(_forward, _backward)
