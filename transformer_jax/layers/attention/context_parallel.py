"""Attention on a mesh that splits the length, by the exchange of DeepSpeed-Ulysses.

Outside attention a device has all heads of some tokens. One all-to-all gives it some heads of all
tokens, and another takes the output back. In between, every kernel sees whole rows, with their
documents and their window, and under a causal mask all devices have the same work.
"""

import math

import jax.numpy as jnp

from transformer_jax.layers.attention.kernels import Heads
from transformer_jax.sharding import active_shards, constrain


def split_by_tokens(heads: Heads) -> Heads:
    return constrain(heads, "batch", "length", "heads")


def to_whole_rows(query: Heads, key: Heads, value: Heads) -> tuple[Heads, Heads, Heads]:
    """Key/value heads are repeated where there are fewer than devices to take them."""
    devices = active_shards("attending")
    if active_shards("length") == 1 or query.shape[2] % devices:
        return query, key, value
    copies = devices // math.gcd(devices, key.shape[2])
    key, value = (jnp.repeat(x, copies, axis=2) for x in (key, value))
    query, key, value = (_split_by_heads(split_by_tokens(x)) for x in (query, key, value))
    return query, key, value


def from_whole_rows(output: Heads) -> Heads:
    return output if active_shards("length") == 1 else split_by_tokens(_split_by_heads(output))


def _split_by_heads(heads: Heads) -> Heads:
    return constrain(heads, "batch", None, "attending")
