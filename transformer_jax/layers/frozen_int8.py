"""An 8-bit matrix that gradients pass through, as they must through the base under LoRA."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers import int8
from transformer_jax.layers.linear import product


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FrozenInt8Matrix(int8.Int8Matrix):
    """Its inputs are not rounded, since rounding has no gradient."""

    compute: Compute = dataclasses.field(default=DEFAULT, metadata={"static": True})

    @classmethod
    def rounded(cls, matrix: Float[Array, "outputs inputs"], compute: Compute) -> Any:
        return cls(**vars(int8.Int8Matrix.of(matrix)), compute=compute)

    def times(
        self, x: Float[Array, "rows inputs"], multiply: Callable[[Array, Array], Array]
    ) -> Float[Array, "rows outputs"]:
        @jax.checkpoint  # Otherwise a widened copy of each matrix would be kept for the gradient.
        def times(x: Array, matrix: FrozenInt8Matrix) -> Array:
            mixed, values = int8._hadamard(x * matrix.spread), matrix.values
            sums = product("ni,oi->no", mixed, values.astype(self.compute.dtype), self.compute)
            return sums * matrix.scale + jnp.sum(x * matrix.mean, axis=1, keepdims=True)

        return times(x, self)  # type: ignore[no-any-return]
