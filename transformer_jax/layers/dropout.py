"""Dropout. Its key is an argument: a model applies dropout with a key, and none with None."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

Key = Array | None


def split(key: Key, count: int) -> Sequence[Key]:
    """Splits a key into `count` independent keys. None gives that many Nones."""
    if key is None:
        return [None] * count
    return [fold(key, index) for index in range(count)]


def fold(key: Array, index: int | Array) -> UInt32[Array, "2"]:
    """Derives a new key from a key and an index, like `jax.random.fold_in`."""
    return _hash(2 * jnp.uint32(index) + jnp.arange(2, dtype=jnp.uint32), key)


def dropout(x: Float[Array, "*shape"], rate: float, key: Key) -> Float[Array, "*shape"]:
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean."""
    if key is None or rate == 0:
        return x
    keep = random_bits(key, x.shape) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(keep, x * (1 / (1 - rate)), 0)


def random_bits(key: Array, shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    index = sum(
        jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
        * jnp.uint32(math.prod(shape[axis + 1 :]) % 2**32)
        for axis in range(len(shape))
    )
    return _hash(jnp.asarray(index), key)


def _hash(counter: UInt32[Array, "*shape"], key: Array) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser, with a word of the key mixed in before each round.

    It fuses into the neighbouring arithmetic, where Threefry's twenty rounds cost a pass of their
    own. An element's bits depend on its index alone, so they are the same on every mesh.
    """
    words = jax.random.key_data(key) if key.dtype != jnp.uint32 else key
    bits = counter * jnp.uint32(0x9E3779B9) + words[0]
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B) + words[-1]
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
