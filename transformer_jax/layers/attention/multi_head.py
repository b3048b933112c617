"""Multi-head attention, for self- and cross-attention alike."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer_jax.errors import UserError
from transformer_jax.hardware.compute import DEFAULT, Compute
from transformer_jax.layers.attention import context_parallel, kernels, probe
from transformer_jax.layers.attention.context import Layout
from transformer_jax.layers.attention.kv_cache import KeysValues, LayerCache
from transformer_jax.layers.attention.masks import Mask
from transformer_jax.layers.attention.mechanisms.full import FULL, Mechanism
from transformer_jax.layers.dropout import Key
from transformer_jax.layers.linear import Linear, in_float32, weight
from transformer_jax.layers.norms import RMSNorm
from transformer_jax.layers.positions import RoPE
from transformer_jax.sharding import divisors
from transformer_jax.utils.flax import nnx

Vectors = Float[Array, "batch length width"]


class MultiHeadAttention(nnx.Module):
    """Attention in several heads, of which groups may share their keys and values.

    Args:
        kv_heads: The number of heads of keys and values. By default, `heads`.
        head_size: The features of one head. By default, `width / heads`.
        bias: For all projections, or for the query, key, value and output in turn.
        qk_norm: RMSNorm on each head's queries and keys.
        qk_norm_epsilon: That norm's epsilon.
        score_cap: Each score s becomes cap tanh(s / cap).
        dropout: The share of the attention weights that are dropped.
        value_embedding: Adds a gate for `model.value_embeddings`.
        mechanism: Which keys a query reads, and how. By default, all of them under a softmax.

    Example:
        attention = tj.MultiHeadAttention(32, heads=4, kv_heads=2, rngs=rngs)
        y = attention(x, mask=tj.causal_mask())  # [2, 5, 32]
    """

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
        qk_norm_epsilon: float = 1e-5,
        scale: float | None = None,
        score_cap: float | None = None,
        dropout: float = 0.0,
        zero_output: bool = False,
        value_embedding: bool = False,
        mechanism: Mechanism = FULL,
        compute: Compute = DEFAULT,
    ) -> None:
        kv_heads = kv_heads or heads
        check_heads(width, heads, kv_heads, head_size)
        self.head_dim = head_dim = head_size or width // heads
        self.kv_heads = kv_heads
        biases = (bias,) * 4 if isinstance(bias, bool) else bias
        linear = functools.partial(Linear, axes=("embed", "heads"), compute=compute, rngs=rngs)
        self.query = linear(width, heads * head_dim, bias=biases[0])
        self.key = linear(width, kv_heads * head_dim, bias=biases[1])
        self.value = linear(width, kv_heads * head_dim, bias=biases[2])
        self.output = linear(
            heads * head_dim,
            width,
            bias=biases[3],
            axes=("heads", "embed"),
            zero=zero_output,
            to_residual=True,
        )
        self.query_norm = RMSNorm(head_dim, qk_norm_epsilon, keep_dtype=True) if qk_norm else None
        self.key_norm = RMSNorm(head_dim, qk_norm_epsilon, keep_dtype=True) if qk_norm else None
        self.value_gate = weight(jnp.ones(kv_heads), (None,)) if value_embedding else None
        self.scale = head_dim**-0.5 if scale is None else scale
        self.dropout, self.score_cap = dropout, score_cap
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
        """Returns the attention's output for each query.

        Args:
            query: The vectors that the queries are made from.
            key: Those of the keys. By default the same, which is self-attention.
            value: Those of the values. By default, those of the keys.
            mask: A `Mask`, or an array in which 0 blocks a key.
            rotary: What `rotary_positions` returns.
        """
        source = self.project(query if key is None else key, value, rotary)
        return self.mix(query, Layout.of(mask, rotary, bias), None, dropout_key, source)[0]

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
        layout, key = Layout.of(mask, rotary, bias), query if key is None else key
        queries = self._heads(self.query(query), self.query_norm, rotary)
        keys = self._heads(self.key(key), self.key_norm, rotary)
        return self.mechanism.weights(queries, keys, self._scoring(layout, None), layout)

    def mix(
        self,
        x: Vectors,
        layout: Layout,
        kv_cache: LayerCache | None,
        dropout_key: Key,
        source: KeysValues | None = None,
    ) -> tuple[Vectors, LayerCache | None]:
        """Attends from x to a source, or else to x and the tokens in the cache, which x joins."""
        positioned = layout.with_positions(x)
        queries = self._heads(self.query(positioned), self.query_norm, layout.rope)
        keys, values = (source or self.project(positioned, x, layout.rope)).heads()
        if self.value_gate is not None and layout.token_values is not None:
            added = self._heads(layout.token_values), self.value_gate[...][:, None]
            values = in_float32(lambda own, embedded, gate: own + gate * embedded, values, *added)
        scoring, mechanism = self._scoring(layout, dropout_key), self.mechanism
        if kv_cache is None:
            probe.record(self, lambda: mechanism.weights(queries, keys, scoring, layout))
            whole_rows = context_parallel.to_whole_rows(queries, keys, values)
            heads = context_parallel.from_whole_rows(mechanism.attend(*whole_rows, scoring, layout))
        else:
            heads, kv_cache = mechanism.extend(queries, keys, values, kv_cache, scoring, layout)
        return self.output(heads.reshape(*x.shape[:2], -1)), kv_cache

    def project(
        self, key: Vectors, value: Vectors | None = None, rope: RoPE | None = None
    ) -> KeysValues:
        keys = self._heads(self.key(key), self.key_norm, rope)
        return KeysValues.of(keys, self._heads(self.value(key if value is None else value)))

    def empty_cache(self, slots: int, beams: int, capacity: int) -> LayerCache:
        head_shape = self.kv_heads, self.head_dim, self.compute.activation_dtype
        return self.mechanism.empty_cache(slots, beams, capacity, *head_shape)

    def _scoring(self, layout: Layout, dropout_key: Key) -> kernels.Scoring:
        if layout.bias is not None and layout.new_tokens is None and self.mechanism != FULL:
            raise UserError("Only full attention takes a bias, or an array as a mask. Give a Mask.")
        return kernels.Scoring(
            self.scale,
            layout.mask,
            None,
            self.dropout,
            dropout_key,
            self.compute,
            cap=self.score_cap,
        )

    def _heads(
        self, x: Vectors, norm: RMSNorm | None = None, rope: RoPE | None = None
    ) -> kernels.Heads:
        heads = context_parallel.split_by_tokens(x.reshape(*x.shape[:2], -1, self.head_dim))
        if norm is not None:
            heads = norm(heads)
        if rope is not None:
            heads = rope(heads)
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
