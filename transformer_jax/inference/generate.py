"""Generation on token ids."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from transformer_jax.errors import UserError
from transformer_jax.inference import programs
from transformer_jax.inference.config import DecodeConfig
from transformer_jax.inference.requests import options_for
from transformer_jax.inference.state import Method, Options
from transformer_jax.models.text import Decodable, check_ids, read_source


class Generated(NamedTuple):
    tokens: Int[Array, "batch size"]
    """With the end token, if one came, and then zeros."""
    lengths: Int[Array, "batch"]


def generate(
    model: Decodable,
    ids: Int[Array, "batch length"],
    real: Int[Array, "batch length"] | None = None,
    *,
    start: int = 0,
    **options: Any,
) -> Generated:
    """Generates on token ids, in one compiled program that can be called under `jax.jit`.

    It returns `tokens`, with any end token and then zeros, and their `lengths`.

    Args:
        ids: The prompts of a language model, or the sources of an encoder-decoder.
        start: The token after which an encoder-decoder writes.

    Example:
        tokens, lengths = tj.generate(model, ids, max_new_tokens=8, beams=2)
    """
    config = DecodeConfig().updated(**options)
    forced = config.forced_first_token or 0, config.forced_last_token or 0
    for checked in (ids, np.array([start, *forced])):
        check_ids(checked, model.vocabulary)
    width = 1 if model.has_encoder else ids.shape[1]
    space = model.config.context + 1 - width
    size = config.limit(1, default=space)
    if size < 1 or (model.config.positions == "learned" and config.limit(width, space) > space):
        raise UserError(
            f"A prompt of {width} tokens and the tokens to generate do not fit this model's "
            f"context of {model.config.context}. Shorten the prompt or lower max_new_tokens."
        )
    mask: Any = np.ones(ids.shape, bool) if real is None else real != 0
    lengths = np.ones(len(ids), np.int32) if model.has_encoder else mask.sum(1, dtype=np.int32)
    limits = ((config.max_length or 2**30) - lengths).clip(0, size)
    each = options_for([config] * len(ids), lengths, limits, lengths + limits, range(len(ids)))
    return Generated(*_generate(model, ids, mask, each, Method.of(config), start, size))


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _generate(
    model: Decodable,
    ids: Array,
    real: Array,
    options: Options,
    method: Method,
    start: int,
    size: int,
) -> Generated:
    rows, sources = jnp.arange(len(ids)), read_source(model, ids, real)
    if model.has_encoder:
        prompts = jnp.full((len(ids), 1), start)
    else:
        prompts = jnp.take_along_axis(ids, jnp.argsort(~real), axis=1)  # The padding goes last.
    width = prompts.shape[1]
    shape = programs.Shape(len(ids), width + size, ids.shape[1:] if sources else ())
    state = programs.empty_state(model, method, shape, capacity=shape.size)
    tokens = jnp.pad(prompts, ((0, 0), (0, size)))
    state = programs.admit(
        state, programs.Prompts(rows, tokens, options.start, 0 * rows, options), sources
    )
    if width > 1:
        state = programs.prefill(model, state, rows, prompts, jnp.maximum(options.start - 1, 0))
    outputs = programs.advance(model, method, state, jnp.int32(size), jnp.int32(0))[1].outputs
    lengths = outputs.lengths[:, 0] - options.start
    new = jnp.take_along_axis(outputs.tokens[:, 0], options.start[:, None] + jnp.arange(size), 1)
    return Generated(jnp.where(jnp.arange(size) < lengths[:, None], new, 0), lengths)
