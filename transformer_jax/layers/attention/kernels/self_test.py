"""Tests a fused kernel against the reference on the real device, before a model relies on it."""

import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from transformer_jax.hardware.compute import Compute
from transformer_jax.layers.attention.kernels.portable import Heads, Scoring, dense
from transformer_jax.layers.attention.masks import Mask

Attend = Callable[[Heads, Heads, Heads, Scoring], Heads]
LENGTH = 256
TOLERANCE = 0.03
"""The largest error of an output or a gradient, as a share of its largest value."""


class Case(NamedTuple):
    """What may lead a kernel to other code."""

    head_dim: int
    grouped: bool
    causal: bool
    segmented: bool
    windowed: bool
    with_lengths: bool

    @classmethod
    def of(cls, query: Heads, key: Heads, mask: Mask) -> "Case":
        grouped, segmented = query.shape[2] > key.shape[2], mask.key_segments is not None
        return cls(
            query.shape[3],
            grouped,
            mask.causal,
            segmented,
            mask.window is not None,
            mask.segment_lengths is not None,
        )


@functools.cache
def failure(attend: Attend, case: Case, compute: Compute) -> str | None:
    """Why the kernel cannot be trusted, or None. It may be called while a model is traced."""
    try:
        with ThreadPoolExecutor(1) as pool:  # Another thread is outside the caller's trace.
            found = pool.submit(error, attend, case, compute).result()
    except Exception as problem:  # A missing library or a broken driver can raise anything.
        reason = str(problem).strip() or type(problem).__name__
        return f"it failed its self-test with {reason.splitlines()[0][:200]}"
    return None if found < TOLERANCE else f"it was off by {found:.0%} in its self-test"


def error(attend: Attend, case: Case, compute: Compute, length: int = LENGTH) -> float:
    """The kernel's largest error in the output and the gradients, against float32."""
    random = np.random.default_rng(0)
    heads = (4, 2, 2, 4) if case.grouped else (2, 2, 2, 2)
    *inputs, cotangent = (
        random.normal(size=(2, length, count, case.head_dim)).astype(compute.dtype)
        for count in heads
    )
    mask = mask_of(case, length)

    def results(kernel: Attend, compute: Compute, mask: Mask, *inputs: Heads) -> list[Array]:
        scoring = Scoring(case.head_dim**-0.5, mask, compute=compute)
        output, backward = jax.vjp(
            lambda *x: kernel(x[0], x[1], x[2], scoring).astype(jnp.float32), *inputs
        )
        return [output, *backward(cotangent.astype(np.float32))]

    @jax.jit
    def largest_error(*arguments: Mask | Heads) -> Array:
        exact = dataclasses.replace(compute, dtype=jnp.float32)
        expected = results(lambda *x: dense(*x)[0], exact, *arguments)  # type: ignore[arg-type]
        pairs = zip(results(attend, compute, *arguments), expected, strict=True)  # type: ignore[arg-type]
        return jnp.max(jnp.stack([jnp.abs(a - b).max() / jnp.abs(b).max() for a, b in pairs]))

    return float(largest_error(mask, *inputs))


def mask_of(case: Case, length: int) -> Mask:
    """One row has four documents. The other is all padding, or with lengths, one document."""
    window = length // 5 if case.windowed else None
    if not case.segmented:
        return Mask(case.causal, window=window)
    lengths = np.array([[length // 10, 1, length // 2, 0], [length, 0, 0, 0]], np.int32)
    lengths[0, -1] = length - lengths[0].sum()
    ids: Any = np.stack([np.repeat(np.arange(1, 5, dtype=np.int32), row) for row in lengths])
    if case.with_lengths:
        return Mask(case.causal, ids, ids, window=window, segment_lengths=jnp.asarray(lengths))
    ids[0, -length // 8 :] = ids[1] = 0
    return Mask(case.causal, ids, ids, window=window)
