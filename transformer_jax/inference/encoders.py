"""Runs an encoder of text over inputs of any lengths."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float

from transformer_jax import sharding
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference.batching import Input, filled_rows, in_batches, power_of_two
from transformer_jax.models.encoder import TextEncoder
from transformer_jax.models.text import check_ids

PACKED_WIDTH = 128
"""Long enough to fill well, and short enough for attention to cost little."""


def run_encoder(
    function: Callable[[TextEncoder, Any], Any],
    model: TextEncoder,
    mesh: Mesh,
    rows: Sequence[Input],
    least_width: int = 16,
) -> list[Any]:
    """Each row's output of a jitted function of the model and a batch."""
    for row in rows:
        check_ids(np.array(row["ids"]), model.vocabulary)
    widths = [min(power_of_two(len(row["ids"]), least_width), model.config.context) for row in rows]
    tokens = DEFAULT.platform.inference_tokens
    return in_batches(
        lambda batch, _: function(model, batch), mesh, rows, widths, lambda n: tokens // n
    )


def head_logits(
    model: TextEncoder, mesh: Mesh, rows: Sequence[Input]
) -> list[Float[np.ndarray, "tokens labels"]]:
    """For each token of each input, or from a classifier, one row for the whole input."""
    return _run_packed(_logits, model, mesh, rows, pooled=model.kind == "classes")


def embeddings(
    model: TextEncoder, mesh: Mesh, rows: Sequence[Input]
) -> list[Float[np.ndarray, "width"]]:
    """One vector for each input, by `model.pooling`."""
    return [x[0] for x in _run_packed(_embeddings, model, mesh, rows, pooled=True)]


def _run_packed(
    function: Callable[..., jax.Array],
    model: TextEncoder,
    mesh: Mesh,
    rows: Sequence[Input],
    *,
    pooled: bool,
) -> list[np.ndarray]:
    """Short inputs share a row, so that little is padding.

    The function has an output for each token, or if `pooled`, for each text of the row.
    """
    lengths = [len(row["ids"]) for row in rows]
    groups = list(filled_rows(lengths, min(PACKED_WIDTH, model.config.context)))
    packed = [
        {name: np.concatenate([rows[i][name] for i in group]) for name in ("ids", "types")}
        | {"segments": np.repeat(np.arange(len(group)) + 1, [lengths[i] for i in group])}
        for group in groups
    ]
    texts = None
    if pooled:
        texts, lengths = power_of_two(max(map(len, groups), default=1), 16), [1] * len(rows)
    function = functools.partial(function, texts=texts)
    outputs = run_encoder(function, model, mesh, packed, PACKED_WIDTH if len(groups) > 1 else 16)
    found: dict[int, np.ndarray] = {}
    for group, logits in zip(groups, outputs, strict=True):
        found |= zip(group, np.split(logits, np.cumsum([lengths[i] for i in group])), strict=False)
    return [found[i] for i in range(len(rows))]


@functools.partial(jax.jit, static_argnames="texts")
def _logits(
    model: TextEncoder, batch: Any, texts: int | None
) -> Float[jax.Array, "batch positions labels"]:
    """Given the most `texts` in a row, for each of those, and otherwise for each token."""
    inputs = batch["ids"], batch["segments"], batch["types"]
    hidden = (
        model.pooled(*inputs, jnp.arange(1, texts + 1)[None]) if texts else model.hidden(*inputs)
    )
    return sharding.constrain(model.logits(hidden).astype("float32"))


@functools.partial(jax.jit, static_argnames="texts")
def _embeddings(
    model: TextEncoder, batch: Any, texts: int
) -> Float[jax.Array, "batch texts width"]:
    inputs = batch["ids"], batch["segments"], None, jnp.arange(1, texts + 1)[None]
    vectors = model.pooled(*inputs, pooling=model.config.pooling).astype(jnp.float32)
    if model.config.unit_embeddings:
        vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return sharding.constrain(vectors)
