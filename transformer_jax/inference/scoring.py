"""The log-probabilities of given tokens, read through the same `extend` that generates them."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float

from transformer_jax import sharding
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference.batching import Input, in_batches, power_of_two
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.requests import Request, Running
from transformer_jax.layers.attention.kv_cache import Cache
from transformer_jax.models.text import Decodable, check_ids, read_source

CHUNK = 128
"""The most tokens of one row that the model reads at a time."""


class Target(NamedTuple):
    """Tokens to score, and what the model reads before them."""

    prompt: Sequence[int]
    """At least one token. For an encoder-decoder it begins with the start token."""
    tokens: Sequence[int]
    source: Sequence[int] = ()


def score_targets(model: Decodable, mesh: Mesh, targets: Sequence[Target]) -> list[list[float]]:
    """The log-probability of each token of each target, in nats. A source must fit the context."""
    context = model.config.context
    owners, windows, widths = [], [], []
    for index, target in enumerate(targets):
        check_ids(np.array([*target.prompt, *target.tokens, *target.source]), model.vocabulary)
        for window in _windows(target, context):
            owners.append(index)
            windows.append(window)
            longest = max(len(window["ids"]), len(target.source))
            widths.append(min(power_of_two(longest, 16), context))

    def most_rows(width: int) -> int:
        by_logits = DEFAULT.platform.max_logits // (min(width, CHUNK) * model.vocabulary)
        return max(min(DEFAULT.platform.inference_tokens // width, by_logits), 1)

    rows = in_batches(lambda batch, _: _logprobs(model, batch), mesh, windows, widths, most_rows)
    logprobs: list[list[float]] = [[] for _ in targets]
    for index, window, row in zip(owners, windows, rows, strict=True):
        logprobs[index] += row[window["first"] : len(window["ids"])].tolist()
    return logprobs


def _windows(target: Target, context: int) -> Iterator[Input]:
    """One row, or past the context, a row for each window that generation would read."""
    tokens = [*target.prompt, *target.tokens]
    running = Running(Request(target.prompt, len(target.tokens), _NO_OPTIONS), context)
    while running.length < len(tokens):
        start, stop = running.unread, running.pause_length
        yield {
            "ids": np.array(tokens[start : stop - 1], np.int32),
            "targets": np.array(tokens[start + 1 : stop], np.int32),
            "first": running.length - 1 - start,
            "source": np.array(target.source, np.int32),
            "source_length": len(target.source),
        }
        running.tokens += tokens[running.length : stop]
        running.begin_window()


_NO_OPTIONS = DecodeConfig()


@jax.jit
def _logprobs(model: Decodable, batch: dict[str, Array]) -> Float[Array, "rows length"]:
    """Only the positions from each row's `first` to its last real one have a meaning."""
    (rows, width), lengths = batch["ids"].shape, batch["real"].sum(axis=1)
    size = min(width, CHUNK)
    starts = jnp.arange(math.ceil(width / size)) * size
    cache = model.empty_cache(rows, 1, width)
    if model.has_encoder:
        mask = jnp.arange(width) < batch["source_length"][:, None]
        cache = dataclasses.replace(cache, sources=read_source(model, batch["source"], mask))

    def in_chunks(x: Array) -> Array:
        return jnp.pad(x, ((0, 0), (0, -width % size))).reshape(rows, -1, size).swapaxes(0, 1)

    def read(cache: Cache, chunk: tuple[Array, Array, Array]) -> tuple[Cache, Array]:
        start, ids, targets = chunk
        counts = (lengths - start).clip(0, size)
        hidden, cache = model.extend(sharding.constrain(ids, "batch"), counts, cache)

        def of_targets() -> Array:
            logits = model.logits(hidden).astype(jnp.float32)
            chosen = jnp.take_along_axis(logits, targets[..., None], axis=2)[..., 0]
            return chosen - jax.nn.logsumexp(logits, axis=2)

        has_targets = jnp.any((counts > 0) & (batch["first"] < start + size))
        return cache, jax.lax.cond(has_targets, of_targets, lambda: jnp.zeros(ids.shape, "float32"))

    chunks = starts, in_chunks(batch["ids"]), in_chunks(batch["targets"])
    return sharding.constrain(jax.lax.scan(read, cache, chunks)[1].swapaxes(0, 1).reshape(rows, -1))
