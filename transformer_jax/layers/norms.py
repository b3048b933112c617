"""LayerNorm and RMSNorm, always computed in float32."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax._flax import nnx
from transformer_jax.layers.linear import weight


class RMSNorm(nnx.Module):
    """x / sqrt(mean(x²) + epsilon), times a learned scale."""

    def __init__(self, width: int, epsilon: float = 1e-5) -> None:
        self.scale = weight(jnp.ones(width), (None,))
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        x = x.astype(jnp.float32)
        mean_square = jnp.mean(x * x, axis=-1, keepdims=True)
        return x * jax.lax.rsqrt(mean_square + self.epsilon) * self.scale[...]


class LayerNorm(RMSNorm):
    """RMSNorm of the centred input, plus a learned bias."""

    def __init__(self, width: int, epsilon: float = 1e-5) -> None:
        super().__init__(width, epsilon)
        self.bias = weight(jnp.zeros(width), (None,))

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        x = x.astype(jnp.float32)
        return super().__call__(x - jnp.mean(x, axis=-1, keepdims=True)) + self.bias[...]


class NoNorm(RMSNorm):
    """Leaves its input as it is, to show what a norm is for."""

    def __init__(self, width: int, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        return x.astype(jnp.float32)


NORMS: dict[str, type[RMSNorm]] = {"layer": LayerNorm, "rms": RMSNorm, "none": NoNorm}
