"""Attention functions from outside the package."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.errors import UserError
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kernels import Heads, Scoring
from transformer_jax.layers.attention.mechanisms.full import Mechanism, for_each_head

Function = TypeVar("Function", bound=Callable[..., Any])
BUILT_IN = ("full", "window", "longformer", "linear", "compressed")
# A run names its function and never a module, so opening one imports and runs nothing.
REGISTERED: dict[str, "Custom"] = {}


def register_attention(function: Function) -> Function:
    """Lets `model.attention` choose a function by its name.

    Args:
        function: It takes a query, a key and a value, each [batch, heads, length, head_dim], and a
            mask that is False where blocked. It returns the output and the weights.

    Example:
        @tj.register_attention
        def unscaled(query, key, value, mask):
            return tj.scaled_dot_product_attention(query, key, value, mask, scale=1.0)
    """
    if function.__name__ in BUILT_IN:
        raise UserError(f"There is an attention named {function.__name__} already. Rename yours.")
    REGISTERED[function.__name__] = Custom(function)
    return function


@dataclasses.dataclass(frozen=True)
class Custom(Mechanism):
    function: Callable[..., Any]

    def attend(
        self, query: Heads, key: Heads, value: Heads, scoring: Scoring, layout: Layout
    ) -> Heads:
        return self._call(query, key, value, layout)[0].swapaxes(1, 2)

    def weights(
        self, query: Heads, key: Heads, scoring: Scoring, layout: Layout
    ) -> Float[Array, "batch heads queries keys"]:
        return self._call(query, key, key, layout)[1]

    def _call(self, query: Heads, key: Heads, value: Heads, layout: Layout) -> tuple[Array, Array]:
        shape = query.shape[1], key.shape[1]
        allowed = layout.mask.dense(*shape)
        allowed = jnp.ones((1, *shape), bool) if allowed is None else allowed
        # Padding may read every key, so that a plain softmax meets no row that is all blocked.
        allowed |= ~allowed.any(axis=-1, keepdims=True)
        heads = (for_each_head(query, x).swapaxes(1, 2) for x in (query, key, value))
        found = self.function(*heads, allowed[:, None])
        if not (isinstance(found, tuple) and len(found) == 2):
            raise UserError(f"{self.function.__name__} must return its output and its weights.")
        return found
