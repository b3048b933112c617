"""A checksum of an array's bits that is the same on every mesh, and in NumPy.

It is made of sums modulo 2**32, whose order does not matter, so each device works on the shard
that it holds and no array is gathered.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def checksum(array: jax.Array | np.ndarray) -> int:
    if isinstance(array, jax.Array):
        devices: Any = list(array.sharding.device_set)
        if len(devices) > 1 or devices[0].platform != "cpu":
            return int(_on_devices(array))
    return int(_checksum(np, np.asarray(array, order="C")))  # No copy, and nothing to compile.


def _checksum(xp: Any, array: Any) -> Any:
    """Each step is one-to-one in each element, so a change to any one element changes the sum."""
    words = xp.atleast_1d(array).view(f"uint{8 * min(array.dtype.itemsize, 4)}").astype("uint32")
    while words.ndim:
        words *= np.uint32(0x9E3779B1)  # With the shift, this spreads each bit over the word.
        words ^= words >> 15
        words *= 2 * xp.arange(words.shape[-1], dtype="uint32") + 1  # An odd factor per position.
        words = words.sum(axis=-1, dtype="uint32")
    return words


@jax.jit
def _on_devices(array: jax.Array) -> jax.Array:
    return jnp.asarray(_checksum(jnp, array))
