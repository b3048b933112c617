"""Matrix products in mixed precision."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax._flax import nnx
from transformer_jax.hardware import DEFAULT, Compute
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.sharding import Axes

LORA_SCALE = 2.0
"""LoRA's alpha over its rank."""
FEW_ROWS = 128


def product(equation: str, a: Array, b: Array, compute: Compute = DEFAULT) -> Array:
    """An einsum of two arrays in the compute type, with a float32 result."""
    if compute.dtype == jnp.float32:
        # Accelerators round float32 operands unless told not to. A CPU does not, and on JAX 0.12
        # telling it so makes a product of one row eight times slower.
        precision = None if compute.platform == "cpu" else jax.lax.Precision.HIGHEST
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.einsum(equation, a, b, precision=precision)
    return _narrow_product(equation, compute.dtype, a, b)


def _einsum(equation: str, dtype: Any, a: Array, b: Array) -> Array:
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(equation, a, b, preferred_element_type=jnp.float32)


# Autodiff would multiply the float32 cotangent in float32, which loses two thirds of the gain.
_narrow_product = jax.custom_vjp(_einsum, nondiff_argnums=(0, 1))


def _forward(equation: str, dtype: Any, a: Array, b: Array) -> tuple[Array, Any]:
    narrow = a.astype(dtype), b.astype(dtype)
    types = jnp.zeros((), a.dtype), jnp.zeros((), b.dtype)
    return _einsum(equation, dtype, *narrow), (narrow, types)


def _backward(equation: str, dtype: Any, saved: Any, grad: Array) -> tuple[Array, Array]:
    (a, b), (like_a, like_b) = saved
    left, right, out = equation.replace("->", ",").split(",")
    return (
        _einsum(f"{out},{right}->{left}", dtype, grad, b).astype(like_a.dtype),
        _einsum(f"{left},{out}->{right}", dtype, a, grad).astype(like_b.dtype),
    )


_narrow_product.defvjp(_forward, _backward)


def project(
    x: Float[Array, "*batch inputs"],
    matrix: Float[Array, "outputs inputs"] | Int8Matrix,
    compute: Compute,
) -> Float[Array, "vectors outputs"]:
    """x Wᵀ, for all the vectors of x."""
    rows, on_cpu = x.reshape(-1, x.shape[-1]), compute.platform == "cpu"
    narrow = isinstance(matrix, Int8Matrix) or compute.dtype != jnp.float32
    if on_cpu and narrow and len(rows) == 1:
        # XLA's fast 8-bit and 16-bit kernels for CPUs need two rows.
        return project(jnp.pad(rows, ((0, 1), (0, 0))), matrix, compute)[:1]
    if isinstance(matrix, Int8Matrix):
        exact = functools.partial(jnp.einsum, preferred_element_type=jnp.int32)
        turned = on_cpu and 8 <= len(rows) <= FEW_ROWS
        return matrix.times(rows, functools.partial(_rows_times, exact, turned))
    turned = on_cpu and not narrow and 2 <= len(rows) <= FEW_ROWS
    return _rows_times(functools.partial(product, compute=compute), turned, rows, matrix)


def _rows_times(einsum: Callable[..., Array], turned: bool, rows: Array, matrix: Array) -> Array:
    """A CPU's kernel first copies its right operand. With few rows, copying the matrix takes as
    long as the product, so it is `turned` to the left. The barrier stops XLA from turning it back.
    """
    if turned:
        return jax.lax.optimization_barrier(einsum("oi,ni->on", matrix, rows)).T
    return einsum("ni,oi->no", rows, matrix)


def weight(value: Array, axes: Axes) -> nnx.Param:
    """A parameter that carries its logical axes."""
    return nnx.Param(value, axes=axes)


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], deviation: float) -> Array:
    """Random starting values with a given standard deviation."""
    limit = deviation * math.sqrt(3)
    return jax.random.uniform(rngs.params(), shape, minval=-limit, maxval=limit)


class Linear(nnx.Module):
    """x Wᵀ + b. W is [outputs, inputs], and starts with Glorot's variance, or at zero."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        rngs: nnx.Rngs,
        bias: bool = True,
        zero: bool = False,
        axes: Axes = (None, None),
        compute: Compute = DEFAULT,
    ) -> None:
        """`axes` are those of the inputs and of the outputs."""
        shape = (inputs, outputs)
        start = jnp.zeros(shape) if zero else uniform(rngs, shape, math.sqrt(2 / sum(shape)))
        self.kernel = weight(start.T, axes[::-1])
        self.bias = weight(jnp.zeros(outputs), axes[1:]) if bias else None
        self.lora_down: nnx.Param | None = nnx.data(None)
        self.lora_up: nnx.Param | None = nnx.data(None)
        self.compute = compute

    def add_lora(self, rank: int, rngs: nnx.Rngs) -> None:
        """W becomes W + LORA_SCALE up down, where the new term starts at zero."""
        (outputs, inputs), axes = self.kernel.shape, self.kernel.axes
        self.lora_down = weight(uniform(rngs, (inputs, rank), inputs**-0.5).T, (None, axes[1]))
        self.lora_up = weight(jnp.zeros((outputs, rank)), (axes[0], None))

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        times = functools.partial(project, compute=self.compute)
        y = times(x, self.kernel.get_value())
        if self.lora_down is not None and self.lora_up is not None:
            y += times(LORA_SCALE * times(x, self.lora_down[...]), self.lora_up[...])
        if self.bias is not None:
            y += self.bias[...]
        # An accelerator is short of memory bandwidth; a CPU is slow at 16-bit arithmetic.
        dtype = jnp.float32 if self.compute.platform == "cpu" else self.compute.dtype
        return y.reshape(*x.shape[:-1], -1).astype(dtype)
