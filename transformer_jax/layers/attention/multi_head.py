"""Multi-head attention, for self- and cross-attention alike."""

import functools
from typing import Any

from jaxtyping import Array, Float

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention import kernels, probe
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.mechanisms.full import FULL, KeysValues, Mechanism
from transformer_jax.layers.dropout import Key
from transformer_jax.layers.linear import Linear
from transformer_jax.layers.norms import RMSNorm
from transformer_jax.layers.positions import RoPE
from transformer_jax.sharding import constrain, divisors
from transformer_jax.utils.flax import nnx

Vectors = Float[Array, "batch length width"]


class MultiHeadAttention(nnx.Module):
    """Attention in several heads, of which groups may share their keys and values."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        rngs: nnx.Rngs,
        kv_heads: int | None = None,
        head_size: int | None = None,
        bias: bool | tuple[bool, bool, bool, bool] = True,
        qk_norm: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
        zero_output: bool = False,
        mechanism: Mechanism = FULL,
        compute: Compute = DEFAULT,
    ) -> None:
        """`bias` is for all projections, or for the query, key, value and output in turn."""
        kv_heads = kv_heads or heads
        check_heads(width, heads, kv_heads, head_size)
        self.head_size = depth = head_size or width // heads
        biases = (bias,) * 4 if isinstance(bias, bool) else bias
        linear = functools.partial(Linear, axes=("embed", "heads"), compute=compute, rngs=rngs)
        self.query = linear(width, heads * depth, bias=biases[0])
        self.key = linear(width, kv_heads * depth, bias=biases[1])
        self.value = linear(width, kv_heads * depth, bias=biases[2])
        self.output = linear(
            heads * depth,
            width,
            bias=biases[3],
            axes=("heads", "embed"),
            zero=zero_output,
            to_residual=True,
        )
        self.query_norm = RMSNorm(depth, keep_dtype=True) if qk_norm else None
        self.key_norm = RMSNorm(depth, keep_dtype=True) if qk_norm else None
        self.scale = depth**-0.5 if scale is None else scale
        self.dropout = dropout
        self.mechanism, self.compute = mechanism, compute

    def __call__(
        self,
        query: Vectors,
        key: Vectors | None = None,
        value: Vectors | None = None,
        *,
        mask: Mask | Array | None = None,
        rotary: RoPE | None = None,
        bias: Float[Array, "#batch heads queries keys"] | None = None,
        dropout_key: Key = None,
    ) -> Vectors:
        """The keys default to the queries, which is self-attention, and the values to the keys."""
        memory = self.project(query if key is None else key, value, rotary)
        return self.read(query, memory, Layout.of(mask, rotary, bias), dropout_key)

    def weights(
        self,
        query: Vectors,
        key: Vectors | None = None,
        *,
        mask: Mask | Array | None = None,
        rotary: RoPE | None = None,
        bias: Float[Array, "#batch heads queries keys"] | None = None,
    ) -> Float[Array, "batch heads queries keys"]:
        """How much each query attends to each key."""
        keys = self._heads(self.key(query if key is None else key), self.key_norm, rotary)
        layout = Layout.of(mask, rotary, bias)
        queries, scoring = self._ask(query, layout, None)
        return self.mechanism.weights(queries, keys, scoring, layout)

    def mix(self, x: Vectors, layout: Layout, past: Any, dropout_key: Key) -> tuple[Vectors, Any]:
        """Self-attention as a block's mixer. In decoding, it also returns the mechanism's state."""
        placed = layout.placed(x)
        memory = self.project(placed, x, layout.rotary)
        if past is None:
            state = (
                None if layout.room is None else self.mechanism.remember(*memory.heads(), layout)
            )
            return self.read(placed, memory, layout, dropout_key), state
        queries, scoring = self._ask(placed, layout, None)
        heads, state = self.mechanism.step(queries, *memory.heads(), past, scoring, layout)
        return self.output(heads.reshape(*x.shape[:2], -1)), state

    def project(
        self, key: Vectors, value: Vectors | None = None, rotary: RoPE | None = None
    ) -> KeysValues:
        keys = self._heads(self.key(key), self.key_norm, rotary)
        return KeysValues.of(keys, self._heads(self.value(key if value is None else value)))

    def read(self, query: Vectors, memory: KeysValues, layout: Layout, dropout_key: Key) -> Vectors:
        (queries, scoring), (keys, values) = self._ask(query, layout, dropout_key), memory.heads()
        probe.record(self, lambda: self.mechanism.weights(queries, keys, scoring, layout))
        heads = self.mechanism.attend(queries, keys, values, scoring, layout)
        return self.output(heads.reshape(*query.shape[:2], -1))

    def _ask(
        self, query: Vectors, layout: Layout, dropout_key: Key
    ) -> tuple[kernels.Heads, kernels.Scoring]:
        if layout.bias is not None and self.mechanism != FULL:
            raise UserError("Only full attention takes a bias, or an array as a mask. Give a Mask.")
        scoring = kernels.Scoring(
            self.scale, layout.mask, None, self.dropout, dropout_key, self.compute
        )
        return self._heads(self.query(query), self.query_norm, layout.rotary), scoring

    def _heads(
        self, x: Vectors, norm: RMSNorm | None = None, rotary: RoPE | None = None
    ) -> kernels.Heads:
        heads = constrain(x.reshape(*x.shape[:2], -1, self.head_size), "batch", None, "heads")
        if norm is not None:
            heads = norm(heads)
        if rotary is not None:
            heads = rotary(heads)
        return heads.astype(x.dtype)


def check_heads(width: int, heads: int, kv_heads: int, head_size: int | None) -> None:
    if head_size is None and width % heads:
        raise UserError(
            f"model.heads={heads} does not divide model.width={width}. It can be {divisors(width)}."
        )
    if heads % kv_heads:
        raise UserError(
            f"model.kv_heads={kv_heads} does not divide model.heads={heads}. "
            f"It can be {divisors(heads)}."
        )
