"""The attention of recurrent models: a decoder's state reads an encoder's outputs."""

import functools
from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention.dot_product import masked_softmax
from transformer_jax.layers.linear import Linear, product, uniform, weight
from transformer_jax.utils.flax import nnx

States = Float[Array, "batch queries width"]
Encoded = Float[Array, "batch keys width"]
Weights = Float[Array, "batch queries keys"]
Score = Literal["dot", "general", "concat"]


class LuongAttention(nnx.Module):
    """The scores of Luong et al. (2015), for a state s and an encoder's output h.

    dot is s·h, general is s·(W h), and concat is v·tanh(W [s; h]).

    Args:
        score: `dot`, `general` or `concat`.

    Example:
        context, weights = tj.LuongAttention(32, "dot", rngs=rngs)(x[:, 0], encoded)
    """

    def __init__(
        self, width: int, score: Score = "general", *, rngs: nnx.Rngs, compute: Compute = DEFAULT
    ) -> None:
        if score not in ("dot", "general", "concat"):
            raise UserError(f"There is no score {score!r}. Choose dot, general or concat.")
        linear = functools.partial(Linear, width, width, bias=False, compute=compute, rngs=rngs)
        # From zero, general starts with even weights; unscaled scores would start out saturated.
        self.key = None if score == "dot" else linear(zero=score == "general")
        self.query = linear() if score == "concat" else None
        start = uniform(rngs, (width,), width**-0.5)
        self.vector = weight(start, (None,)) if score == "concat" else None
        self.compute = compute

    def __call__(
        self,
        states: States | Float[Array, "batch width"],
        encoded: Encoded,
        mask: Shaped[Array, "batch keys"] | None = None,
    ) -> tuple[Array, Array]:
        """Returns the context vector and the weights.

        Args:
            states: A decoder's state for each row, or several.
            mask: A 0 blocks a key.
        """
        allowed = None if mask is None else jnp.asarray(mask)[:, None] != 0
        queries = states.reshape(len(encoded), -1, states.shape[-1])
        context, weights = self.read(queries, self.keys(encoded), encoded, allowed)
        return context.reshape(states.shape), weights.reshape(*states.shape[:-1], -1)

    def keys(self, encoded: Encoded) -> Encoded:
        """The part of the scores that is the same at every step."""
        return encoded if self.key is None else self.key(encoded)

    def read(
        self, states: States, keys: Encoded, encoded: Encoded, allowed: Array | None
    ) -> tuple[States, Weights]:
        if self.query is None or self.vector is None:
            scores = product("bqd,bkd->bqk", states, keys, self.compute)
        else:
            hidden = jnp.tanh(self.query(states)[:, :, None] + keys[:, None])
            scores = jnp.sum(hidden * self.vector[...], axis=-1)
        weights = masked_softmax(scores, allowed)
        return product("bqk,bkd->bqd", weights, encoded, self.compute), weights


class BahdanauAttention(LuongAttention):
    """The additive score of Bahdanau et al. (2015), v·tanh(W s + U h), which is Luong's concat.

    The two differ in how a decoder uses them, which `models/recurrent.py` has.

    Example:
        context, weights = tj.BahdanauAttention(32, rngs=rngs)(x[:, 0], encoded)  # [2, 32], [2, 5]
    """

    def __init__(self, width: int, *, rngs: nnx.Rngs, compute: Compute = DEFAULT) -> None:
        super().__init__(width, "concat", rngs=rngs, compute=compute)
