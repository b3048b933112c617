"""Scores many continuations at once, as benchmarks need: each shared prefix is read only once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from transformer_jax import sharding
from transformer_jax.hardware.compute import DEFAULT
from transformer_jax.inference import prefix_trees
from transformer_jax.inference.batching import in_rows, power_of_two
from transformer_jax.inference.prefix_trees import Continuation
from transformer_jax.layers.attention.kv_cache import NewTokens
from transformer_jax.layers.attention.multi_head import Vectors
from transformer_jax.models.ensemble import Ensemble
from transformer_jax.models.text import LanguageModel, check_ids

SHORTEST_ROW = 256
"""Shorter rows would pack badly, and longer ones would spend their time on attention."""
LONGEST_TREE = 2048
"""A tree's mask is a dense square, so longer rows hold plain sequences."""


class Likelihood(NamedTuple):
    logprob: float
    """The sum over the scored tokens, in nats."""
    is_greedy: bool
    """Whether each of them is the likeliest token at its position."""


def score_continuations(
    model: LanguageModel | Ensemble, mesh: Mesh, pairs: Sequence[tuple[list[int], list[int]]]
) -> list[Likelihood]:
    """Scores the second ids of each pair after the first, which must not be empty.

    The model reads as much of a pair's end as fits its context. Scored tokens beyond that get
    further windows.
    """
    owners: list[int] = []
    windows: list[Continuation] = []
    for index, (prompt, scored) in enumerate(pairs):
        check_ids(np.array(prompt + scored), model.vocabulary)
        windows += _windows(prompt, scored, model.config.context)
        owners += [index] * (len(windows) - len(owners))
    logprobs, is_greedy = np.zeros(len(pairs)), np.ones(len(pairs), bool)
    learned = [x.config.context for x in _members(model) if x.config.positions == "learned"]
    lengths = [min([power_of_two(len(x.inputs), SHORTEST_ROW), *learned]) for x in windows]
    for length in sorted(set(lengths)):
        as_trees = length <= LONGEST_TREE and all(map(_reads_trees, _members(model)))
        group = {n: x for n, x in enumerate(windows) if lengths[n] == length}
        rows = prefix_trees.pack(group, length, as_trees)
        run = functools.partial(_predictions, model, as_trees=as_trees)
        most_rows = max(DEFAULT.platform.inference_tokens // length, 1)
        outputs = in_rows(run, mesh, [row.arrays for row in rows], most_rows)
        for row, (row_logprobs, row_is_greedy) in zip(rows, outputs, strict=True):
            for window, numbers in row.predictions.items():
                logprobs[owners[window]] += row_logprobs[numbers].sum(dtype=np.float64)
                is_greedy[owners[window]] &= row_is_greedy[numbers].all()
    return list(map(Likelihood, logprobs.tolist(), is_greedy.tolist()))


def _windows(prompt: list[int], scored: list[int], context: int) -> list[Continuation]:
    ids, windows = tuple(prompt + scored), []
    for first in range(len(prompt), len(ids), context):
        stop = min(first + context, len(ids))
        windows.append(Continuation(ids[max(stop - context - 1, 0) : stop], stop - first))
    return windows


def _members(model: LanguageModel | Ensemble) -> list[LanguageModel]:
    return list(model.members) if isinstance(model, Ensemble) else [model]


def _reads_trees(model: LanguageModel) -> bool:
    """The other kinds of attention, and biases by distance, go by a token's index in its row."""
    config = model.config
    return config.attention == "full" and config.positions not in ("alibi", "relative")


def _hidden(model: LanguageModel, batch: dict[str, Array], as_trees: bool) -> Vectors:
    tokens, positions, ends = batch["tokens"], batch["positions"], batch["subtree_ends"]
    if not as_trees:
        return model.hidden(tokens, jnp.cumsum(positions == 0, axis=1) * (ends > 0))
    (rows, length), index = tokens.shape, jnp.arange(tokens.shape[1])
    visible = (index <= index[:, None]) & (index[:, None] < ends[:, None])
    new_tokens = NewTokens(
        positions,
        real=ends > 0,
        destinations=jnp.broadcast_to(index, tokens.shape),
        visible=jax.lax.optimization_barrier(visible),  # It is computed once, for all layers.
        beams=1,
    )
    x = model.decoder_stem(model.embedding(tokens), positions)
    return model.decoder.extend(x, new_tokens, model.empty_cache(rows, 1, length), tokens)[0]


@functools.partial(jax.jit, static_argnames="as_trees")
def _predictions(
    model: LanguageModel | Ensemble, batch: dict[str, Array], as_trees: bool
) -> tuple[Float[Array, "rows predictions"], Bool[Array, "rows predictions"]]:
    """Logits are computed only for the scored tokens of all rows, a chunk at a time."""
    hidden = jnp.concatenate([_hidden(x, batch, as_trees) for x in _members(model)], axis=-1)
    is_scored, chunk = batch["is_scored"], DEFAULT.platform.inference_tokens // 16
    shape, size = is_scored.shape, is_scored.size + -is_scored.size % chunk
    scored = jnp.stack(jnp.nonzero(is_scored, size=size, fill_value=(0, shape[1] - 1)))

    def predict(number: Array, results: Any) -> Any:
        at = tuple(jax.lax.dynamic_slice_in_dim(scored, number * chunk, chunk, axis=1))
        logits, targets = model.logits(hidden[at[0], batch["readers"][at]]), batch["targets"][at]
        chosen = jnp.take_along_axis(logits, targets[:, None], axis=1)[:, 0]
        logprobs, is_greedy = chosen - jax.nn.logsumexp(logits, axis=1), chosen == logits.max(1)
        return results[0].at[at].set(logprobs), results[1].at[at].set(is_greedy)

    empty = jnp.zeros(shape), jnp.zeros(shape, bool)
    logprobs, is_greedy = jax.lax.fori_loop(0, -(-is_scored.sum() // chunk), predict, empty)
    return sharding.constrain(logprobs), sharding.constrain(is_greedy)
