"""The position-wise feed-forward layer."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.linear import Linear, in_float32
from transformer_jax.utils.flax import nnx

Activation = Literal["relu", "squared_relu", "gelu", "gelu_tanh", "silu"]


@jax.custom_jvp
def relu(x: Array) -> Array:
    """ReLU whose gradient needs only the output, so a GPU can fuse it into the matrix product."""
    return jnp.maximum(x, 0)


relu.defjvps(lambda tangent, y, _: jnp.where(y > 0, tangent, 0))

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "squared_relu": lambda x: relu(x) ** 2,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


class FeedForward(nnx.Module):
    """down(f(up x)), or when gated, down(f(gate x) * up x). Gated SiLU is SwiGLU.

    Args:
        hidden: The features between `up` and `down`.
        activation: f, which is `relu`, `squared_relu`, `gelu`, `gelu_tanh` or `silu`.
        gated: Whether there is a `gate`.
        bias: Whether the matrices have biases.

    Example:
        y = tj.FeedForward(32, 128, activation="silu", gated=True, rngs=rngs)(x)  # [2, 5, 32]
    """

    def __init__(
        self,
        width: int,
        hidden: int,
        *,
        rngs: nnx.Rngs,
        activation: Activation = "relu",
        gated: bool = False,
        bias: bool = True,
        zero_output: bool = False,
        experts: int = 0,
        compute: Compute = DEFAULT,
    ) -> None:
        linear = functools.partial(Linear, bias=bias, experts=experts, compute=compute, rngs=rngs)
        inside = None if experts else "hidden"  # A device holds whole experts.
        self.gate = linear(width, hidden, axes=("embed", inside)) if gated else None
        self.up = linear(width, hidden, axes=("embed", inside))
        self.down = linear(
            hidden, width, axes=(inside, "embed"), zero=zero_output, to_residual=True
        )
        self.activation = activation

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        activate = ACTIVATIONS[self.activation]
        if self.gate is None and activate is relu:  # ReLU is exact in any type.
            return self.down(relu(self.up(x)))
        if self.gate is None:
            return self.down(in_float32(activate, self.up(x)))
        return self.down(in_float32(lambda gate, up: activate(gate) * up, self.gate(x), self.up(x)))
