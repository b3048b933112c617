"""Matrix products in mixed precision."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.dropout import random_bits
from transformer_jax.layers.int8 import Int8Matrix
from transformer_jax.layers.parameters import Role
from transformer_jax.sharding import Axes, active_shards
from transformer_jax.utils.flax import nnx

LORA_SCALE = 2.0
"""LoRA's alpha over its rank."""
FEW_ROWS = 128
"""Up to this many rows, a CPU multiplies faster with the matrix as the left operand."""


def product(
    equation: str, a: Array, b: Array, compute: Compute = DEFAULT, dtype: Any = jnp.float32
) -> Array:
    """An einsum of two arrays in the compute type, summed in float32. Its result has `dtype`."""
    if compute.dtype == jnp.float32:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.einsum(equation, a, b, precision=compute.platform.float32_precision)
    return _narrow_product(equation, compute, dtype, a, b)


def _einsum(equation: str, compute: Compute, dtype: Any, a: Array, b: Array) -> Array:
    a, b = a.astype(compute.dtype), b.astype(compute.dtype)
    return jnp.einsum(equation, a, b, preferred_element_type=dtype)


# Autodiff would multiply a float32 cotangent in float32, and round a float32 weight's gradient.
_narrow_product = jax.custom_vjp(_einsum, nondiff_argnums=(0, 1, 2))


def _forward(equation: str, compute: Compute, dtype: Any, a: Array, b: Array) -> tuple[Array, Any]:
    narrow = a.astype(compute.dtype), b.astype(compute.dtype)
    types = jnp.zeros((), a.dtype), jnp.zeros((), b.dtype)
    return _einsum(equation, compute, dtype, *narrow), (narrow, types)


def _backward(
    equation: str, compute: Compute, dtype: Any, saved: Any, grad: Array
) -> tuple[Array, Array]:
    (a, b), (like_a, like_b) = saved
    left, right, out = equation.replace("->", ",").split(",")
    grad_a = _einsum(f"{out},{right}->{left}", compute, like_a.dtype, grad, b)
    if compute.backend == "cpu" and equation == "ni,oi->no":
        return grad_a, _summed_over_rows(compute, like_b.dtype, grad, a)
    return grad_a, _einsum(f"{out},{left}->{right}", compute, like_b.dtype, grad, a)


def _summed_over_rows(compute: Compute, dtype: Any, a: Array, b: Array) -> Array:
    """aᵀ b on a CPU, whose 16-bit kernel is twice as fast once the narrower operand is transposed.

    That operand is flattened, since XLA folds a plain transpose back into the product.
    """
    barrier = jax.lax.optimization_barrier
    if a.shape[1] > b.shape[1]:
        return barrier(_summed_over_rows(compute, dtype, b, a)).T
    transposed = barrier(a.astype(compute.dtype).T.ravel()).reshape(a.shape[::-1])
    return _einsum("an,nb->ab", compute, dtype, transposed, b)


_narrow_product.defvjp(_forward, _backward)


def project(
    x: Float[Array, "*batch inputs"],
    matrix: Float[Array, "outputs inputs"] | Int8Matrix,
    compute: Compute,
    dtype: Any = jnp.float32,
) -> Float[Array, "*vectors outputs"]:
    """x Wᵀ, with the leading axes of x flattened into rows, unless a mesh splits both of them."""
    if x.ndim == 3 and active_shards("length") > 1 and not isinstance(matrix, Int8Matrix):
        return product("bli,oi->blo", x.astype(compute.activation_dtype), matrix, compute, dtype)
    rows, on_cpu = x.reshape(-1, x.shape[-1]), compute.backend == "cpu"
    narrow = isinstance(matrix, Int8Matrix) or compute.dtype != jnp.float32
    if on_cpu and narrow and len(rows) == 1:
        # XLA's fast 8-bit and 16-bit kernels for CPUs need two rows.
        return project(jnp.pad(rows, ((0, 1), (0, 0))), matrix, compute, dtype)[:1]
    if isinstance(matrix, Int8Matrix):
        exact = functools.partial(jnp.einsum, preferred_element_type=jnp.int32)
        matrix_first = on_cpu and 8 <= len(rows) <= FEW_ROWS
        return matrix.times(rows, functools.partial(_rows_times, exact, matrix_first)).astype(dtype)
    matrix_first = on_cpu and not narrow and len(rows) <= min(FEW_ROWS, rows.shape[1] // 4)
    multiply = functools.partial(product, compute=compute, dtype=dtype)
    return _rows_times(multiply, matrix_first, rows.astype(compute.activation_dtype), matrix)


def _rows_times(
    einsum: Callable[..., Array], matrix_first: bool, rows: Array, matrix: Array
) -> Array:
    """rows Wᵀ, computed as (W rowsᵀ)ᵀ if `matrix_first`.

    A CPU's kernel first copies its right operand. With few rows, copying the matrix would take as
    long as the product. The barrier stops XLA from swapping the operands back.
    """
    if matrix_first and len(rows) == 1:
        return einsum("oi,i->o", matrix, rows[0])[None]
    if matrix_first:
        return jax.lax.optimization_barrier(einsum("oi,ni->on", matrix, rows)).T
    return einsum("ni,oi->no", rows, matrix)


@jax.custom_jvp
def _add_bias(y: Float[Array, "rows outputs"], bias: Float[Array, "outputs"]) -> Array:
    """The sum has y's type, so that a GPU's matrix kernel can add the bias as it writes."""
    return y + bias.astype(y.dtype)


@_add_bias.defjvp
def _add_bias_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """The bias's gradient is summed over the rows in float32."""
    y = _add_bias(*primals)
    return y, tangents[0] + jnp.broadcast_to(tangents[1], y.shape).astype(y.dtype)


def in_float32(function: Callable[..., Array], x: Array, *others: Array) -> Array:
    """Applies a cheap function in float32, and gives a result of x's type.

    For 16-bit inputs the gradient computes it again, so that no float32 value is kept in memory.
    """

    def widened(*inputs: Array) -> Array:
        return function(*(a.astype(jnp.float32) for a in inputs)).astype(x.dtype)

    if jnp.dtype(x.dtype).itemsize != 2:
        return function(*(jnp.asarray(a, jnp.float32) for a in (x, *others)))
    return jax.checkpoint(widened)(x, *others)


def weight(value: Array, axes: Axes, role: Role = Role.VECTOR) -> nnx.Param:
    """A parameter that carries its logical axes and its role."""
    return nnx.Param(value, axes=axes, role=role)


def uniform(rngs: nnx.Rngs, shape: tuple[int, ...], deviation: float) -> Array:
    """Random starting values with a given standard deviation."""
    return _uniform(rngs.params(), shape) * (deviation * math.sqrt(3))


@functools.partial(jax.jit, static_argnums=1)
def _uniform(key: Array, shape: tuple[int, ...]) -> Array:
    """Uniform from -1 to 1, by a hash. Threefry takes as long to compile as a whole train step."""
    return (random_bits(key, shape) >> 8).astype(jnp.float32) * 2.0**-23 - 1


class Linear(nnx.Module):
    """x Wᵀ + b. W is [outputs, inputs], and starts with Glorot's variance, or at zero.

    Args:
        inputs: The features of x.
        outputs: The features of the result.
        bias: Whether there is a b.
        zero: Whether W starts at zero.
        axes: The logical axes of the inputs and of the outputs, by which a mesh splits W.
        role: How optimizers, LoRA and int8 treat W. A layer outside the blocks has `Role.MATRIX`.
        to_residual: Marks a branch's last layer, whose result has the residual stream's type.

    Example:
        y = tj.Linear(32, 8, rngs=rngs)(x)  # [2, 5, 8]
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        rngs: nnx.Rngs,
        bias: bool = True,
        zero: bool = False,
        axes: Axes = (None, None),
        role: Role = Role.BLOCK_MATRIX,
        to_residual: bool = False,
        experts: int = 0,
        compute: Compute = DEFAULT,
    ) -> None:
        """With `experts`, each weight has a leading axis, and a slice along it can be called."""
        stack, stack_axes = ((experts,), ("experts",)) if experts else ((), ())
        shape, deviation = (*stack, inputs, outputs), math.sqrt(2 / (inputs + outputs))
        initial = jnp.zeros(shape) if zero else uniform(rngs, shape, deviation)
        self.kernel = weight(initial.mT, (*stack_axes, *axes[::-1]), role)
        self.bias = weight(jnp.zeros((*stack, outputs)), (*stack_axes, axes[1])) if bias else None
        self.lora_down: nnx.Param | None = nnx.data(None)
        self.lora_up: nnx.Param | None = nnx.data(None)
        self.compute, self.to_residual, self.is_expert = compute, to_residual, experts > 0

    def add_lora(self, rank: int, rngs: nnx.Rngs) -> None:
        """W becomes W + LORA_SCALE up down, where the new term starts at zero."""
        (*stack, outputs, inputs), axes = self.kernel.shape, self.kernel.axes
        down = uniform(rngs, (*stack, inputs, rank), inputs**-0.5).mT
        self.lora_down = weight(down, (*axes[:-2], None, axes[-1]), Role.LORA)
        self.lora_up = weight(jnp.zeros((*stack, outputs, rank)), (*axes[:-1], None), Role.LORA)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        compute = self.compute
        dtype = compute.residual_dtype if self.to_residual else compute.activation_dtype
        kernel = self.kernel.get_value()
        is_one_row = x.shape[:-1] == (1,) and not isinstance(kernel, Int8Matrix)
        if self.is_expert and is_one_row and compute.backend != "cpu":
            # A product would first copy the chosen expert out of the stack. A sum reads it there.
            y = jnp.sum(x.astype(jnp.float32) * kernel, axis=1)[None].astype(dtype)
        else:
            y = project(x, kernel, compute, dtype)
        if self.lora_down is not None and self.lora_up is not None:
            low_rank = project(x, self.lora_down[...], compute, dtype)
            y += project(LORA_SCALE * low_rank, self.lora_up[...], compute, dtype)
        if self.bias is not None:
            y = _add_bias(y, self.bias[...])
        return y.reshape(*x.shape[:-1], -1)


def lora_names(kernel: str) -> tuple[str, str]:
    """The dotted names of the `down` and `up` factors that belong to a `Linear`'s kernel."""
    layer = kernel.rpartition(".")[0]
    return f"{layer}.lora_down", f"{layer}.lora_up"


def merge_lora(kernel: Array, down: Array, up: Array) -> Float[Array, "*experts outputs inputs"]:
    """The one matrix that computes what a kernel and its LoRA factors do."""
    return (kernel + LORA_SCALE * product("...or,...ri->...oi", up, down)).astype(kernel.dtype)
