"""Multi-head attention, for self- and cross-attention alike."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax._flax import nnx
from transformer_jax.errors import UserError
from transformer_jax.hardware import DEFAULT, Compute
from transformer_jax.layers import kernels
from transformer_jax.layers.dropout import Key
from transformer_jax.layers.linear import Linear
from transformer_jax.layers.masks import Mask
from transformer_jax.layers.norms import RMSNorm
from transformer_jax.layers.positions import Rotary
from transformer_jax.sharding import constrain, divisors

Vectors = Float[Array, "batch length width"]


class KeysValues(NamedTuple):
    """Projected keys and values. Heads come before places, as a step of decoding reads them."""

    keys: Float[Array, "batch groups length depth"]
    values: Float[Array, "batch groups length depth"]

    def write(self, new: "KeysValues", index: Array | int) -> "KeysValues":
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=index, axis=2)
        return KeysValues(put(self.keys, new.keys), put(self.values, new.values))


class Layout(NamedTuple):
    """What attention must know of where the tokens stand. All layers of a stack share one."""

    mask: Mask = Mask()
    rotary: Rotary | None = None
    bias: Float[Array, "#batch heads queries keys"] | None = None

    @classmethod
    def of(
        cls, mask: Mask | Array | None, rotary: Rotary | None = None, bias: Array | None = None
    ) -> "Layout":
        """The mask may be an array that broadcasts to [batch, heads, queries, keys], with 0 to
        block. It is then a bias, since only a description can be kept from becoming a square.
        """
        if mask is None or isinstance(mask, Mask):
            return cls(mask or Mask(), rotary, bias)
        return cls(Mask(), rotary, jnp.where(mask != 0, 0.0 if bias is None else bias, -jnp.inf))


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
            heads * depth, width, bias=biases[3], axes=("heads", "embed"), zero=zero_output
        )
        self.query_norm = RMSNorm(depth) if qk_norm else None
        self.key_norm = RMSNorm(depth) if qk_norm else None
        self.scale = depth**-0.5 if scale is None else scale
        self.dropout = dropout
        self.compute = compute

    def __call__(
        self,
        query: Vectors,
        key: Vectors | None = None,
        value: Vectors | None = None,
        *,
        mask: Mask | Array | None = None,
        rotary: Rotary | None = None,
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
        rotary: Rotary | None = None,
        bias: Float[Array, "#batch heads queries keys"] | None = None,
    ) -> Float[Array, "batch heads queries keys"]:
        """How much each query attends to each key."""
        memory = self.project(query if key is None else key, rotary=rotary)
        layout = Layout.of(mask, rotary, bias)
        return kernels.dense(*self._operands(query, memory, layout, None))[1]

    def mix(
        self, x: Vectors, layout: Layout, past: KeysValues | None, dropout_key: Key
    ) -> tuple[Vectors, KeysValues]:
        """Self-attention as a block's mixer. It also returns all keys and values so far."""
        memory = self.project(x, rotary=layout.rotary)
        if past is not None:
            assert layout.mask.offset is not None
            memory = past.write(memory, layout.mask.offset)
        return self.read(x, memory, layout, dropout_key), memory

    def project(
        self, key: Vectors, value: Vectors | None = None, rotary: Rotary | None = None
    ) -> KeysValues:
        keys = self._heads(self.key(key), self.key_norm, rotary)
        values = self._heads(self.value(key if value is None else value))
        return KeysValues(keys.swapaxes(1, 2), values.swapaxes(1, 2))

    def read(self, query: Vectors, memory: KeysValues, layout: Layout, dropout_key: Key) -> Vectors:
        heads = kernels.attend(*self._operands(query, memory, layout, dropout_key))
        return self.output(heads.reshape(*query.shape[:2], -1))

    def _operands(
        self, query: Vectors, memory: KeysValues, layout: Layout, dropout_key: Key
    ) -> tuple[kernels.Heads, kernels.Heads, kernels.Heads, kernels.Scoring]:
        queries = self._heads(self.query(query), self.query_norm, layout.rotary)
        bias = layout.bias
        if bias is not None:
            if bias.ndim == 3:  # [batch, queries, keys], the same for every head
                bias = bias[:, None]
            shape = 1, queries.shape[2], queries.shape[1], memory.keys.shape[2]
            bias = jnp.broadcast_to(bias, jnp.broadcast_shapes(bias.shape, shape))
        scoring = kernels.Scoring(
            self.scale, layout.mask, bias, self.dropout, dropout_key, self.compute
        )
        return queries, memory.keys.swapaxes(1, 2), memory.values.swapaxes(1, 2), scoring

    def _heads(
        self, x: Vectors, norm: RMSNorm | None = None, rotary: Rotary | None = None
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
